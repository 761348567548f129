// What is wrong now. Each subject has at most one notice, which stays until that subject is mended.

import { $, element } from "./dom.js";

const shown = new Map();

// An error whose message is written for the user.
export class Failure extends Error {
  constructor(subject, message) {
    super(message);
    this.subject = subject;
  }
}

export function notify(subject, message) {
  if (shown.get(subject)?.textContent === message) return;
  mended(subject);
  shown.set(subject, $("notices").appendChild(element("p", "", message)));
}

export function mended(...subjects) {
  for (const subject of subjects) {
    shown.get(subject)?.remove();
    shown.delete(subject);
  }
}
