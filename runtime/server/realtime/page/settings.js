// The settings' fields. Each goes to the server as it is edited, and by itself, so a bad one costs no other.

import { $ } from "./dom.js";
import { mended, notify } from "./notices.js";

let silenceMs = $("silence").defaultValue; // the last that was valid

async function update(connection, subject, session) {
  try {
    await connection?.request("session.update", { session });
    mended(subject);
  } catch (error) {
    if (error.code) notify(subject, `The server refused the ${subject}, and keeps what it had: ${error.message}.`);
  }
}

function sendVoice(connection) {
  if ($("voice").value) update(connection, "voice", { audio: { output: { voice: $("voice").value } } });
}

function sendInstructions(connection) {
  update(connection, "instructions", { instructions: $("instructions").value });
}

async function sendEnding(connection) {
  const type = $("ending").value;
  $("timed").hidden = type !== "server_vad";
  if ($("silence").validity.valid) silenceMs = $("silence").value;
  if ($("silence").validity.valid || $("timed").hidden) mended("silence");
  else notify("silence", `The silence must be a whole number from 100 to 10,000 ms. It stays at ${silenceMs} ms.`);
  const detection = $("timed").hidden ? { type } : { type, silence_duration_ms: Number(silenceMs) };
  try {
    await connection?.request("session.update", { session: { audio: { input: { turn_detection: detection } } } });
    if (type === "semantic_vad") mended("ending");
  } catch (error) {
    if (!error.code || type !== "semantic_vad") return;
    notify("ending", "The server has no turn model, so a silence ends your turn. Its log says how to add one.");
    $("ending").value = "server_vad";
    sendEnding(connection);
  }
}

export function sendAll(connection) {
  mended("ending");
  update(connection, "transcripts", { audio: { input: { transcription: {} } } });
  sendVoice(connection);
  sendInstructions(connection);
  sendEnding(connection);
}

export function showVoices(voices) {
  const chosen = $("voice").value || "ethan";
  $("voice").replaceChildren(...voices.map((name) => new Option(name, name, false, name === chosen)));
  $("voiced").hidden = !voices.length;
}

// `current` gives the connection, if there is one.
export function watch(current) {
  $("voice").oninput = () => sendVoice(current());
  $("instructions").oninput = () => sendInstructions(current());
  $("ending").oninput = $("silence").oninput = () => sendEnding(current());
}
