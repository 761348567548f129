// The microphone and the camera, and why either cannot be had.

import { $ } from "./dom.js";
import { Failure } from "./notices.js";

const FRAME_WIDTH = 640;

function explain(device, error) {
  switch (error.name) {
    case "NotAllowedError":
      return `The ${device} is blocked. Allow it in the browser's settings for this site, then try again.`;
    case "NotFoundError":
      return `No ${device} was found. Connect one, then try again.`;
    default:
      return `The ${device} could not be started. Close other programs that use it, then try again.`;
  }
}

// `signal` stops the stream, even one that is granted later.
async function open(device, constraints, signal, onLost) {
  if (!navigator.mediaDevices) {
    throw new Failure(device, `Browsers give the ${device} only to https and localhost pages. Use a tunnel or TLS.`);
  }
  const stream = await navigator.mediaDevices.getUserMedia(constraints).catch((error) => {
    throw new Failure(device, explain(device, error));
  });
  const [track] = stream.getTracks();
  if (signal.aborted) track.stop();
  signal.throwIfAborted();
  signal.addEventListener("abort", () => track.stop());
  track.onended = () => onLost(new Failure(device, `The ${device} was unplugged or blocked. Restore it, then try again.`));
  return stream;
}

// Resolves to the track. `onSamples` gets 16 ms at a time.
export async function openMicrophone(context, signal, onSamples, onLost) {
  const stream = await open("microphone", { audio: { echoCancellation: true, channelCount: 1 } }, signal, onLost);
  await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  const capture = new AudioWorkletNode(context, "capture", { numberOfOutputs: 0 });
  capture.port.onmessage = ({ data }) => signal.aborted || onSamples(data);
  context.createMediaStreamSource(stream).connect(capture);
  return stream.getTracks()[0];
}

// Resolves, once there is a picture, to a function that gives the newest frame as a JPEG in base64.
export async function openCamera(signal, onLost) {
  const [video, canvas] = [$("preview"), document.createElement("canvas")];
  Object.assign(video, { srcObject: await open("camera", { video: true }, signal, onLost), hidden: false });
  signal.addEventListener("abort", () => Object.assign(video, { srcObject: null, hidden: true }));
  await video.play();
  return () => {
    Object.assign(canvas, { width: FRAME_WIDTH, height: (FRAME_WIDTH * video.videoHeight) / video.videoWidth });
    canvas.getContext("2d").drawImage(video, 0, 0, canvas.width, canvas.height);
    return canvas.toDataURL("image/jpeg", 0.8).split(",")[1];
  };
}
