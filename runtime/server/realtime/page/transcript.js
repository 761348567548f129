// One call's turns on the screen. They follow the server's history, so what is shown is what the model has.

import { $, element } from "./dom.js";

const FOLLOW_PIXELS = 80;

// Keeps the newest turn in view, unless the reader has scrolled up.
function following(change) {
  const log = $("turns");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

class Turn {
  #words = element("p", "");
  #note = element("div", "note");
  #latency = element("div", "");

  constructor(role) {
    this.box = element("div", `turn waiting ${role}`, this.#words, this.#note, this.#latency);
    following(() => $("turns").append(this.box));
  }

  append(text) {
    following(() => this.#words.append(text));
  }

  setText(text) {
    this.box.classList.remove("waiting");
    following(() => this.#words.replaceChildren(text));
  }

  setNote(note) {
    this.box.classList.remove("waiting");
    following(() => this.#note.replaceChildren(note));
  }

  setLatency(latency) {
    following(() => this.#latency.replaceChildren(latency));
  }
}

export class Transcript {
  #turns = new Map(); // by item id, for as long as the history has them

  begin() {
    const last = $("turns").lastElementChild;
    if (last.matches(".turn")) following(() => last.after(element("div", "divider", "New call: the model starts afresh")));
  }

  add(id, role) {
    this.#turns.set(id, new Turn(role));
    return this.get(id);
  }

  get(id) {
    return this.#turns.get(id);
  }

  forget(id) {
    this.get(id)?.box.classList.add("forgotten");
    this.get(id)?.setNote("forgotten, to make room");
    this.#turns.delete(id);
  }

  end() {
    for (const turn of this.#turns.values()) {
      if (turn.box.matches(".user.waiting")) turn.setNote("the call ended before this was transcribed");
    }
  }
}
