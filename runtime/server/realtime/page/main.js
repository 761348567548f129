// The page's controls. It is a client of /v1/realtime like any other.

import { Call } from "./call.js";
import { $ } from "./dom.js";
import { Failure, mended, notify } from "./notices.js";
import { fetchModel } from "./server.js";
import * as settings from "./settings.js";

let call = null;

const key = () => $("key").value.trim();

function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text; // or a screen reader would say it again
}

function render() {
  for (const id of ["camera", "mute", "interrupt", "send"]) $(id).disabled = !call?.connected;
  if (call) setText("call", call.connected ? "End call" : "Cancel");
  else setText("call", "Start call");
  $("call").classList.toggle("ends", Boolean(call));
  $("camera").ariaPressed = Boolean(call?.filming);
  $("mute").ariaPressed = Boolean(call?.muted);
  $("status").dataset.state = call?.state ?? "Not connected";
  setText("status", $("status").dataset.state);
}

function showLevel(peak) {
  $("level").style.width = `${100 * Math.sqrt(peak)}%`;
}

function report(failure) {
  if (failure.subject === "key") $("keyed").hidden = false;
  if (failure instanceof Failure) notify(failure.subject, failure.message);
  else notify("server", `This browser could not start the call (${failure.name}). Try a newer one.`);
}

async function loadModel(signal) {
  const model = await fetchModel(key(), signal);
  mended("key", "server");
  $("model").textContent = model.id;
  settings.showVoices(model.voices);
}

async function start() {
  const starting = new Call({
    onChange: render,
    onLevel: showLevel,
    onConnect() {
      $("keyed").hidden = true;
      settings.sendAll(starting.connection);
    },
    onEnd(failure) {
      call = null;
      mended("camera", "reply", "server");
      if (failure) report(failure);
      showLevel(0);
      render();
    },
  });
  call = starting;
  render();
  try {
    await loadModel(starting.signal);
    await starting.start(key());
  } catch (failure) {
    starting.end(failure);
  }
}

// Messages that did not reach the history go back in the field, ahead of anything typed since.
let unsent = "";

async function sendTyped() {
  const text = $("typed").value.trim();
  if (!text || !call?.connected) return;
  $("typed").value = unsent = "";
  try {
    await call.type(text);
    if (!unsent) mended("message");
  } catch (error) {
    const since = $("typed").value.replace(unsent, "").trim();
    unsent = `${unsent} ${text}`.trim();
    $("typed").value = `${unsent} ${since}`.trim();
    notify("message", `Your message was not sent: ${error.message}. It is back in the field.`);
  }
}

function onSubmit(id, action) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

function onPress(id, action) {
  $(id).onclick = () => {
    action();
    render();
  };
}

onPress("call", () => (call ? call.end() : start()));
onPress("camera", () => call.toggleCamera());
onPress("mute", () => call.toggleMute());
onPress("interrupt", () => call.interrupt());
onSubmit("typing", sendTyped);
onSubmit("keyed", () => call || start());
$("key").onchange = () => loadModel().catch(report);
$("settings").open = matchMedia("(min-width: 721px)").matches;
settings.watch(() => call?.connection);
loadModel().catch(report);
