// Runs on the audio thread, and posts 16 ms at a time: half of the detector's window.

const PACKET = 384;

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    held = [];

    process([[samples]]) {
      this.held.push(...(samples ?? []));
      if (this.held.length >= PACKET) this.port.postMessage(this.held.splice(0));
      return true;
    }
  },
);
