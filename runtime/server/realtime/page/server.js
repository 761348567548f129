// Reaching the server, and saying why when that fails.

import { Failure } from "./notices.js";

const PING_MS = 2000;
const SILENT_MS = 10_000;
const GIVE_UP_MS = 60_000;
const CONGESTED_BYTES = 256 << 10;

const SILENT = "The server is not answering. Check that it is running and that you are online.";
const DOWN = "The server cannot be reached. Start it or check your connection, then start a call.";
const STOPPING = "The server is stopping. Start a call once it is back.";
const BROKEN = "The server's model has failed. Restart the server; its log tells why.";
const REFUSALS = {
  overloaded: "The server is full. Try again when another call has ended.",
  server_stopping: STOPPING,
  engine_error: BROKEN,
  upgrade_required: "The server is up, but the call did not get through. A proxy in between must allow WebSockets.",
};
const CLOSINGS = {
  1009: "The server ended the call because a message was too large. Start a new one.",
  1011: BROKEN,
  1012: STOPPING,
};

async function get(path, key, signal) {
  const badKey = new Failure("key", key ? "That API key is wrong. Enter it again." : "Enter this server's API key.");
  if (/[^ -~]/.test(key)) throw badKey; // no header can hold it
  const timeout = new AbortController();
  const timer = setTimeout(() => timeout.abort(), SILENT_MS);
  let reply, body;
  try {
    const signals = signal ? [signal, timeout.signal] : [timeout.signal];
    reply = await fetch(path, { headers: { authorization: `Bearer ${key}` }, signal: AbortSignal.any(signals) });
    body = await reply.json();
  } catch {
    throw new Failure("server", timeout.signal.aborted ? SILENT : DOWN);
  } finally {
    clearTimeout(timer);
  }
  if (reply.status === 401) throw badKey;
  if (!reply.ok) throw new Failure("server", REFUSALS[body.error?.code] ?? `The server refused: ${body.error?.message}.`);
  return body;
}

export async function fetchModel(key, signal) {
  return (await get("v1/models", key, signal)).data[0];
}

// A subprotocol may hold few marks, so the rest are percent-encoded.
const asToken = (key) => key.replace(/[^\w.-]/g, (mark) => `%${mark.charCodeAt(0).toString(16)}`);

// One WebSocket to /v1/realtime, which `signal` closes. The listener has onEvent, onSilence and onClose.
export class Connection {
  #pending = []; // requests, oldest first
  #count = 0;
  #unansweredSince = performance.now();
  #socket;
  #listener;

  constructor(key, signal, listener) {
    const url = new URL("v1/realtime", location.href.replace(/^http/, "ws"));
    const socket = new WebSocket(url, key ? ["realtime", `openai-insecure-api-key.${asToken(key)}`] : ["realtime"]);
    this.#socket = socket;
    this.#listener = listener;
    const watchdog = setInterval(() => this.#watch(), PING_MS);
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    socket.onclose = () => get("v1/realtime", key, signal).catch((failure) => listener.onClose(failure));
    socket.onopen = () => {
      socket.onclose = ({ code }) => {
        const message = CLOSINGS[code] ?? "The connection was lost. Check that the server is running, then start a call.";
        listener.onClose(new Failure("server", message));
      };
    };
    signal.addEventListener("abort", () => {
      clearInterval(watchdog);
      socket.onopen = socket.onclose = socket.onmessage = null;
      socket.close();
      for (const request of this.#pending.splice(0)) request.reject(new Error("the call has ended"));
    });
  }

  get congested() {
    return this.#socket.bufferedAmount > CONGESTED_BYTES;
  }

  get open() {
    return this.#socket.readyState === WebSocket.OPEN;
  }

  send(type, fields) {
    if (this.open) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  // Settles when the server has taken the event or refused it. Events are handled in order, so a pong tells which.
  request(type, fields) {
    return new Promise((resolve, reject) => {
      if (!this.open) return reject(new Error("the call has ended"));
      const id = `page_${++this.#count}`;
      this.#pending.push({ id, resolve, reject });
      if (type) this.send(type, { ...fields, event_id: id });
      this.send("ping");
    });
  }

  #receive(event) {
    this.#unansweredSince = null;
    this.#listener.onSilence(null);
    const refused = this.#pending.find((request) => request.id === event.error?.event_id);
    if (refused) refused.reject(Object.assign(new Error(event.error.message), { code: event.error.code }));
    else if (event.type === "pong") this.#pending.shift().resolve();
    else this.#listener.onEvent(event);
  }

  // A hidden tab's timers are slow, so silence counts from a question and not from the last answer.
  #watch() {
    if (this.#unansweredSince === null) {
      this.#unansweredSince = performance.now();
      this.request().catch(() => {});
    }
    const waited = performance.now() - this.#unansweredSince;
    if (waited > GIVE_UP_MS) this.#listener.onClose(new Failure("server", SILENT));
    else if (waited > SILENT_MS) this.#listener.onSilence(SILENT);
  }
}
