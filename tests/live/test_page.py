import os
import shutil
from collections import UserList

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from bench.support import media, speech
from tests.live.calling import KEY, Loudness, quiet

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


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
def test_a_turn_on_the_page(url, script, monkeypatch, tmp_path):
    """Set OMNI_SCREENSHOT to a path to keep a picture of the page."""
    monkeypatch.setattr("runtime.features.transcribe.splitter.VoiceDetector", Loudness)
    script.write("Good", " morning,", " how", " are", " you", " today?")
    (microphone := tmp_path / "said.wav").write_bytes(media.wav(np.concatenate((quiet(2), speech.babble(2), quiet(1)))))
    fakes = "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"
    with sync_playwright() as driver:
        arguments = [*OFFLINE, *fakes, f"--use-file-for-fake-audio-capture={microphone}%noloop"]
        page = driver.chromium.launch(executable_path=CHROMIUM, args=arguments).new_page()
        errors = UserList()  # Playwright marks its handlers, which a list's own method does not allow
        page.on("pageerror", errors.append)
        expect.set_options(timeout=60_000)
        page.goto(url)
        page.get_by_label("API key").fill(KEY)
        page.get_by_role("button", name="Start call").click()
        page.get_by_role("button", name="Camera").click()
        expect(page.locator(".user p").last).to_have_text("Good morning, how are you today?")
        expect(page.locator(".assistant p").last).to_have_text("Good morning, how are you today?")
        expect(page.locator(".legend").last).to_contain_text("Thinker")
        expect(page.locator("#preview")).to_be_visible()
        expect(page.get_by_role("status")).to_have_text("Listening")

        script.write("One", " two", " three", " four", " five", " six", " seven", " eight")
        # The button is pressed as the first packet is handled, however slowly this test runs.
        page.evaluate("""() => new MutationObserver((_, observer) => {
            if (document.getElementById("status").textContent !== "Speaking") return;
            observer.disconnect();
            document.getElementById("interrupt").click();
        }).observe(document.getElementById("status"), { childList: true })""")
        page.get_by_label("Message").fill("Count to eight.")
        page.get_by_role("button", name="Send").click()
        counting = page.locator(".user:has-text('Count') + .assistant p")
        expect(counting).to_contain_text("interrupted")
        expect(counting).not_to_contain_text("eight")
        if path := os.environ.get("OMNI_SCREENSHOT"):
            page.screenshot(path=path)
        page.get_by_role("button", name="End call").click()
        expect(page.get_by_role("status")).to_have_text("Not connected")
        expect(page.locator("#error")).to_be_hidden()
    assert not errors
