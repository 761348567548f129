"""The call page in Chromium, as a test uses it."""

import json
import shutil

from playwright.sync_api import expect

CHROMIUM = shutil.which("chromium")
# No name resolves and nothing runs in the background, so the browser reaches only the test's server.
OFFLINE = (
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
)
# The fake microphone never stops talking, so a gain that starts at 0 says when it is heard.
_HOOKS = """
const source = AudioContext.prototype.createMediaStreamSource;
AudioContext.prototype.createMediaStreamSource = function (stream) {
  return source.call(this, stream).connect((window.voice = new GainNode(this, { gain: 0 })));
};
"""


class Caller:
    def __init__(self, context, url):
        self.context, self.page = context, context.new_page()
        self.errors, self.received = [], []
        self.page.add_init_script(_HOOKS)
        self.page.on("pageerror", lambda error: self.errors.append(error))  # noqa: PLW0108 (Playwright marks handlers)
        self.page.on("websocket", self._follow)
        self.page.goto(url)
        self.status, self.notices = self.page.get_by_role("status"), self.page.get_by_role("alert")
        self.message = self.page.get_by_label("Message")
        self.replies, self.questions = self.page.locator(".assistant"), self.page.locator(".user")

    def _follow(self, socket):
        socket.on("framereceived", lambda frame: self.received.append(json.loads(frame)))

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def start(self, key=None):
        if key:
            self.page.get_by_label("API key").fill(key)
        self.press("Start call")
        expect(self.status).to_have_text("Listening")
        return self

    def film(self):
        self.press("Camera")
        expect(self.page.locator("#camera")).to_have_attribute("aria-pressed", "true")

    def instruct(self, text):
        self.page.get_by_label("Instructions").fill(text)

    def type(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def speak(self):
        self.page.evaluate("voice.gain.value = 1")
        expect(self.status).to_have_text("Hearing you")
        self.page.evaluate("voice.gain.value = 0")

    def events(self, kind, count=1):
        """All of this type, once there are so many."""
        for _ in range(1500):
            if len(found := [event for event in self.received if event["type"] == kind]) >= count:
                return found
            self.page.wait_for_timeout(20)
        raise AssertionError(f"no {kind} came after {[event['type'] for event in self.received[-9:]]}")

    def responses(self, count=1):
        return [event["response"] for event in self.events("response.done", count)]
