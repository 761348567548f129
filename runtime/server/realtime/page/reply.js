// One response of the server's: its words, its sound, its wait, and how it ended.

import { latency } from "./latency.js";

export class Reply {
  item = null; // its id in the history, once it has output
  done = false;
  #interrupted = false;
  #cut = false;
  #wait = null;

  // `asked` is {at, since}: when the user finished, and with what.
  constructor({ connection, player, transcript }, response, asked) {
    Object.assign(this, { connection, player, transcript, asked, id: response.id });
    this.spoken = response.output_modalities.includes("audio");
  }

  // Being made, or still being played.
  get live() {
    return !this.#interrupted && (!this.done || this.player.playing);
  }

  get begun() {
    return this.#wait !== null;
  }

  get #turn() {
    return this.transcript.get(this.item);
  }

  addText(text) {
    this.#turn?.append(text);
    if (!this.spoken) this.#noteWait("text", 0);
  }

  addAudio(base64) {
    if (!this.#interrupted) this.#noteWait("audio", this.player.play(this.item, base64));
  }

  interrupt() {
    if (!this.live) return;
    this.#interrupted = true;
    this.player.stop();
    // Cutting a reply also cancels it.
    if (this.spoken && this.item) this.#cutToWhatWasHeard();
    else if (!this.done) this.connection.send("response.cancel", { response_id: this.id });
  }

  finish({ status, status_details: details, timings }) {
    this.done = true;
    if (this.#wait) this.#turn?.setLatency(latency(this.#wait, timings));
    if (status === "cancelled" || (this.#interrupted && this.spoken)) {
      this.#interrupted = true;
      this.player.stop();
      this.#cutToWhatWasHeard();
    } else if (status === "failed") {
      this.#mark(`failed: ${details.error.message}. Ask again.`);
    } else if (status === "incomplete") {
      this.#mark("cut short at the server's limit");
    } else if (!this.item) {
      this.#mark("the model gave no answer");
    }
  }

  // The call is over.
  abandon() {
    if (this.live) this.#mark("cut off by the end of the call");
  }

  #noteWait(output, delay) {
    if (this.#wait || !this.asked) return;
    this.#wait = { output, since: this.asked.since, seconds: (performance.now() - this.asked.at) / 1000 + delay };
    this.#turn?.setLatency(latency(this.#wait));
  }

  // The server is told how much was played, and is then asked what it keeps.
  #cutToWhatWasHeard() {
    if (this.#cut) return;
    this.#cut = true;
    this.#mark(this.item ? "interrupted" : "interrupted before it began");
    if (!this.spoken || !this.#turn) return;
    const heard = Math.round(1000 * this.player.secondsHeard(this.item));
    this.connection.send("conversation.item.truncate", { item_id: this.item, content_index: 0, audio_end_ms: heard });
    this.connection.send("conversation.item.retrieve", { item_id: this.item });
  }

  #mark(note) {
    (this.item ? this.#turn : this.transcript.add(this.id, "assistant"))?.setNote(note);
  }
}
