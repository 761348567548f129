// One call: joins the devices, the server and the transcript. The microphone and the player share one clock.

import { openCamera, openMicrophone } from "./devices.js";
import { Failure, mended, notify } from "./notices.js";
import { Player, RATE } from "./player.js";
import { Reply } from "./reply.js";
import { Connection } from "./server.js";
import { Transcript } from "./transcript.js";

const FRAME_SECONDS = 0.25;
const CONGESTED_FRAME_SECONDS = 1.5; // the server takes the camera for off after 2 s

// The view has onConnect, onChange, onLevel and onEnd.
export class Call {
  transcript = new Transcript();
  connected = false;
  #life = new AbortController();
  #context = new AudioContext({ sampleRate: RATE, latencyHint: "interactive" });
  #microphone = null;
  #camera = null; // {life, frame}
  #reply = null;
  #asked = null;
  #hearing = false;
  #silent = false;
  #sent = { seconds: 0, at: 0, lastFrame: -Infinity }; // of audio, and when the last of it went
  #typing = Promise.resolve();

  constructor(view) {
    this.view = view;
    this.player = new Player(this.#context);
    this.player.onIdle = view.onChange;
  }

  get signal() {
    return this.#life.signal;
  }

  get muted() {
    return this.#microphone?.enabled === false;
  }

  get filming() {
    return Boolean(this.#camera?.frame);
  }

  get state() {
    if (this.#silent) return "No answer";
    if (!this.connected) return "Connecting";
    if (this.#reply?.live) return this.#reply.begun ? "Speaking" : "Thinking";
    if (this.muted) return "Muted";
    return this.#hearing ? "Hearing you" : "Listening";
  }

  async start(key) {
    const end = (failure) => this.end(failure);
    this.#microphone = await openMicrophone(this.#context, this.signal, (samples) => this.#hear(samples), end);
    this.signal.throwIfAborted();
    mended("microphone");
    this.connection = new Connection(key, this.signal, {
      onEvent: (event) => this.#receive(event),
      onSilence: (message) => this.#setSilent(message),
      onClose: end,
    });
  }

  end(failure) {
    if (this.signal.aborted) return;
    this.#life.abort();
    this.stopCamera();
    this.transcript.end();
    // A server that is stopping sends its last reply faster than it plays.
    if (failure && this.#reply?.done && this.player.playing) {
      this.player.onIdle = () => this.#context.close();
    } else {
      this.#reply?.abandon();
      this.#context.close();
    }
    this.view.onEnd(failure);
  }

  toggleMute() {
    this.#microphone.enabled = this.muted;
  }

  async toggleCamera() {
    if (this.#camera) return this.stopCamera();
    const camera = (this.#camera = { life: new AbortController(), frame: null });
    const fail = (failure) => {
      if (camera !== this.#camera) return;
      notify("camera", failure instanceof Failure ? failure.message : "The camera gave no picture. Try again.");
      this.stopCamera();
    };
    try {
      camera.frame = await openCamera(camera.life.signal, fail);
      mended("camera");
      this.view.onChange();
    } catch (failure) {
      fail(failure);
    }
  }

  stopCamera() {
    this.#camera?.life.abort();
    this.#camera = null;
    this.connection?.send("input_image_buffer.append", { image: null });
    this.view.onChange();
  }

  interrupt() {
    this.#reply?.interrupt();
  }

  // Rejects if the message did not reach the history. Messages go one at a time.
  type(text) {
    const at = performance.now();
    const added = this.#typing.then(() => {
      this.interrupt();
      this.#sendFrame();
      const item = { type: "message", role: "user", content: [{ type: "input_text", text }] };
      return this.connection.request("conversation.item.create", { item });
    });
    this.#typing = added.then(() => this.#respond(at)).catch(() => {});
    return added;
  }

  async #respond(at) {
    this.interrupt(); // a spoken turn may have ended meanwhile
    this.#asked = { at, since: "you sent it" };
    await this.connection.request("response.create").catch((error) => {
      const answered = error.code === "conversation_already_has_active_response";
      if (error.code && !answered) notify("reply", `No reply was made: ${error.message}.`);
    });
  }

  // Frames are paced by the microphone, as timers stall on a busy machine and in a hidden tab.
  #hear(samples) {
    this.view.onLevel(Math.max(...samples.map(Math.abs)));
    if (!this.connected) return;
    const period = this.connection.congested ? CONGESTED_FRAME_SECONDS : FRAME_SECONDS;
    if (this.#sent.seconds - this.#sent.lastFrame >= period) this.#sendFrame();
    const pcm = Int16Array.from(samples, (sample) => 32767 * Math.max(-1, Math.min(1, sample)));
    const audio = btoa(String.fromCharCode(...new Uint8Array(pcm.buffer)));
    this.connection.send("input_audio_buffer.append", { audio });
    this.#sent.seconds += samples.length / RATE;
    this.#sent.at = performance.now();
  }

  #sendFrame() {
    if (!this.filming) return;
    this.connection.send("input_image_buffer.append", { image: this.#camera.frame() });
    this.#sent.lastFrame = this.#sent.seconds;
  }

  #setSilent(message) {
    if (message) notify("server", message);
    else if (this.#silent) mended("server");
    this.#silent = Boolean(message);
    this.view.onChange();
  }

  #receive(event) {
    const turn = this.transcript.get(event.item_id ?? event.item?.id);
    switch (event.type) {
      case "session.created":
        this.connected = true;
        this.transcript.begin();
        this.view.onConnect();
        break;
      case "input_audio_buffer.speech_started":
        this.#hearing = true;
        this.interrupt();
        break;
      case "input_audio_buffer.speech_stopped":
        this.#hearing = false;
        this.#asked = { at: this.#sent.at - 1000 * this.#sent.seconds + event.last_word_ms, since: "your last word" };
        break;
      case "conversation.item.added": {
        const added = this.transcript.add(event.item.id, event.item.role);
        if (event.item.role === "assistant") this.#reply.item = event.item.id;
        else if (event.item.content[0].text) added.setText(event.item.content[0].text);
        break;
      }
      case "conversation.item.deleted":
        this.transcript.forget(event.item_id);
        break;
      case "conversation.item.input_audio_transcription.completed":
        if (event.transcript) turn?.setText(event.transcript);
        else turn?.setNote("no words were made out");
        break;
      case "conversation.item.input_audio_transcription.failed":
        turn?.setNote(`heard, but not transcribed: ${event.error.message}`);
        break;
      case "conversation.item.retrieved":
        turn?.setText(event.item.content[0].transcript);
        break;
      case "response.created":
        this.#reply = new Reply(this, event.response, this.#asked);
        mended("reply");
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        this.#reply.addText(event.delta);
        break;
      case "response.output_audio.delta":
        this.#reply.addAudio(event.delta);
        break;
      case "response.done":
        this.#reply.finish(event.response);
        break;
      case "error":
        if (event.error.code !== "response_cancel_not_active") notify("reply", `The server says: ${event.error.message}.`);
    }
    this.view.onChange();
  }
}
