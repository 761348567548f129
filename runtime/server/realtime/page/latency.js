// A reply's wait, and the stages of the server's work on it.

import { element } from "./dom.js";

const STAGES = {
  prepared: "prompt",
  encoded: "encoders",
  first_token: "Thinker",
  first_frame: "Talker",
  first_audio: "codec",
};

const ms = (seconds) => `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;

// `wait` is {output, since, seconds}. `timings` come with the reply's end.
export function latency(wait, timings) {
  const headline = [`First ${wait.output} `, element("b", "", ms(wait.seconds)), ` after ${wait.since}`];
  if (!timings) return element("div", "latency", ...headline);
  const [bar, legend] = [element("div", "bar"), element("div", "legend")];
  let before = 0;
  Object.entries(STAGES).forEach(([moment, name], index) => {
    if (timings[moment] === null) return;
    const took = timings[moment] - before;
    before = timings[moment];
    const [piece, label] = [element("span", ""), element("span", "", `${name} ${ms(took)}`)];
    piece.style.flexGrow = 1000 * took;
    for (const part of [piece, label]) part.style.setProperty("--colour", `var(--stage-${index})`);
    bar.append(piece);
    legend.append(label);
  });
  return element("div", "latency", ...headline, bar, legend);
}
