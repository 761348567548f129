// Plays replies without gaps, and knows how much of one has been heard.

export const RATE = 24000;
const LEAD_SECONDS = 0.03; // a first packet lasts 57 ms, so a little slack saves a gap after it

export class Player {
  item = null; // the id of the last reply that it was given
  onIdle = () => {};
  #sources = new Set();
  #seconds = 0; // of that reply, played or waiting
  #endsAt = 0;

  constructor(context) {
    this.context = context;
  }

  get playing() {
    return this.#sources.size > 0;
  }

  // Returns the seconds until this packet begins to play.
  play(item, base64) {
    const pcm = new Int16Array(Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate: RATE });
    buffer.getChannelData(0).set(Float32Array.from(pcm, (sample) => sample / 32768));
    const source = new AudioBufferSourceNode(this.context, { buffer });
    const now = this.context.currentTime;
    const startsAt = this.#endsAt < now ? now + LEAD_SECONDS : this.#endsAt;
    source.connect(this.context.destination);
    source.start(startsAt);
    source.onended = () => {
      if (this.#sources.delete(source) && !this.playing) this.onIdle();
    };
    this.#sources.add(source);
    this.#seconds = (item === this.item ? this.#seconds : 0) + buffer.duration;
    this.#endsAt = startsAt + buffer.duration;
    this.item = item;
    return startsAt - now;
  }

  stop() {
    for (const source of this.#sources) source.stop();
    this.#sources.clear();
    const unplayed = Math.max(0, this.#endsAt - this.context.currentTime);
    this.#seconds = Math.max(0, this.#seconds - unplayed);
    this.#endsAt = 0;
  }

  // Of a reply that has been stopped.
  secondsHeard(item) {
    return item === this.item ? this.#seconds : 0;
  }
}
