"""The page in Chromium, against `omni serve` in a process of its own."""

import re
import signal
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from bench.support import media, speech
from bench.support.serving import serving
from bench.support.waiting import eventually
from tests.live.browsing import CHROMIUM, OFFLINE, Caller
from tests.live.scripted import COUNT, PAUSE, STALL, THINK

KEY = "sk-a/b+c=="
MODEL = "--model", "random:tiny", "--max-context", "4096", "--max-streams", "4", "--cache-tokens", "16384"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


def omni_serve(*arguments, key=""):
    return serving(*MODEL, *arguments, key=key, module="tests.live.scripted")


@pytest.fixture(scope="module")
def server():
    with omni_serve("--max-calls", "1", key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    (said := tmp_path_factory.mktemp("page") / "said.wav").write_bytes(media.wav(speech.babble(5)))
    fakes = "--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={said}"
    expect.set_options(timeout=30_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE, "--deny-permission-prompts", *fakes])


@pytest.fixture
def visit(browser):
    callers = []

    def opened(server, permissions=("microphone", "camera"), *, clock=False, **options):
        context = stack.enter_context(browser.new_context(permissions=permissions, **options))
        if clock:
            context.clock.install()
        if not callers:  # an earlier test's call may still be closing
            eventually(lambda: server.metric("omni_open_calls") == 0)
        callers.append(Caller(context, server.url))
        return callers[-1]

    with ExitStack() as stack:
        yield opened
    assert not [error for caller in callers for error in caller.errors]


def pictures(response):
    return response["usage"]["input_token_details"]["image_tokens"]


def test_every_turn_sees_the_camera_and_a_phone_shows_it_all(server, visit):
    caller = visit(server, viewport={"width": 390, "height": 720})
    header = caller.page.locator("header").bounding_box()
    caller.start(KEY).film()
    caller.type("What do you see?")
    assert pictures(caller.responses()[0]) > 0
    expect(caller.replies.last).to_contain_text(re.compile(r"First audio \d+ ms after you sent it.*Thinker"))

    # As on a link that never keeps up. The frames from before it go stale in 2 s.
    caller.page.evaluate("Object.defineProperty(WebSocket.prototype, 'bufferedAmount', {get: () => 1e6}) && 0")
    caller.page.wait_for_timeout(2500)
    caller.speak()
    typed, spoken = caller.responses(2)
    assert pictures(spoken) > pictures(typed)
    expect(caller.questions.last).to_have_text(COUNT)
    expect(caller.replies.last.locator("p")).to_have_text(COUNT)
    expect(caller.replies.last).to_contain_text("cut short")
    [stopped] = caller.events("input_audio_buffer.speech_stopped")
    waited = re.search(r"First audio (\d+) ms after your last word", caller.replies.last.inner_text())
    assert int(waited[1]) >= stopped["audio_end_ms"] - stopped["last_word_ms"] == 64

    for part in (caller.replies.last, caller.message, *map(caller.page.locator, ("#call", "#interrupt", "#preview"))):
        expect(part).to_be_in_viewport(ratio=1)
    assert caller.page.locator("header").bounding_box() == header
    expect(caller.notices).to_be_empty()


def test_an_interrupted_reply_shows_what_the_history_keeps(server, visit):
    caller = visit(server).start(KEY)
    caller.instruct(THINK)
    caller.type("First.")
    expect(caller.status).to_have_text("Thinking")
    caller.press("Interrupt")
    expect(caller.replies).to_have_text(["interrupted before it began"])

    for count, interrupt in enumerate((lambda: caller.press("Interrupt"), caller.speak), start=1):
        caller.instruct(STALL)
        caller.type("Count.")
        reply = caller.replies.nth(count)
        expect(reply.locator("p")).to_have_text(COUNT)
        caller.page.wait_for_timeout(600)  # the player runs dry between two packets
        interrupt()
        kept = caller.events("conversation.item.retrieved", count)[-1]["item"]["content"][0]["transcript"]
        assert kept == "One"
        expect(reply.locator("p")).to_have_text(kept)
        expect(reply.locator(".note")).to_have_text("interrupted")
    expect(caller.notices).to_be_empty()


def test_keys_and_a_full_server(server, visit):
    caller = visit(server)
    expect(caller.notices).to_have_text("Enter this server's API key.")
    field = caller.page.get_by_label("API key")
    for wrong in ("sk-wrong/=", "ключ"):
        field.fill(wrong)
        field.press("Enter")
        expect(caller.notices).to_have_text("That API key is wrong. Enter it again.")
        expect(caller.status).to_have_text("Not connected")
    field.fill(f"{KEY} ")
    field.press("Enter")
    expect(caller.status).to_have_text("Listening")
    expect(caller.notices).to_be_empty()

    second = visit(server)
    second.page.get_by_label("API key").fill(KEY)
    second.press("Start call")
    expect(second.notices).to_contain_text("The server is full")
    caller.press("End call")
    eventually(lambda: server.metric("omni_open_calls") == 0)
    expect(second.start().notices).to_be_empty()


def test_refused_and_revoked_devices(server, visit):
    caller = visit(server, permissions=[])
    caller.page.get_by_label("API key").fill(KEY)
    caller.press("Start call")
    expect(caller.notices).to_contain_text("The microphone is blocked. Allow it")
    caller.context.grant_permissions(["microphone"])
    expect(caller.start().notices).to_be_empty()
    caller.press("Camera")
    expect(caller.notices).to_contain_text("The camera is blocked. Allow it")
    caller.context.grant_permissions(["microphone", "camera"])
    caller.film()
    expect(caller.notices).to_be_empty()

    caller.page.evaluate("preview.srcObject.getTracks()[0].dispatchEvent(new Event('ended'))")
    expect(caller.notices).to_contain_text("The camera was unplugged or blocked")
    expect(caller.page.locator("#preview")).to_be_hidden()
    caller.context.clear_permissions()
    expect(caller.notices).to_contain_text("The microphone was unplugged or blocked")
    expect(caller.status).to_have_text("Not connected")


def test_a_silent_server(server, visit):
    caller = visit(server, clock=True).start(KEY)

    def wait_eleven_seconds():
        for milliseconds in (2000, 2000, 11_000):
            caller.context.clock.fast_forward(milliseconds)

    try:
        server.process.send_signal(signal.SIGSTOP)
        caller.page.wait_for_timeout(200)  # for what it had sent
        wait_eleven_seconds()
        expect(caller.status).to_have_text("No answer")
        expect(caller.notices).to_contain_text("The server is not answering")
        server.process.send_signal(signal.SIGCONT)
        expect(caller.status).to_have_text("Listening")
        expect(caller.notices).to_be_empty()

        caller.press("End call")
        server.process.send_signal(signal.SIGSTOP)
        caller.press("Start call")
        expect(caller.status).to_have_text("Connecting")
        caller.press("Cancel")
        expect(caller.status).to_have_text("Not connected")
        expect(caller.notices).to_be_empty()
        caller.press("Start call")
        wait_eleven_seconds()
        expect(caller.notices).to_contain_text("The server is not answering")
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_settings_apply_as_they_are_edited_and_a_bad_one_costs_no_other(server, visit):
    caller = visit(server)
    caller.page.get_by_label("Reply").select_option("server_vad")
    silence = caller.page.get_by_label("Silence, ms")
    silence.fill("300")
    for bad in ("20000", ""):
        silence.fill(bad)
        expect(caller.notices).to_contain_text("from 100 to 10,000 ms. It stays at 300 ms")
    caller.start(KEY).page.locator("#voice").select_option("aiden")
    caller.instruct("Speak French.")  # and the field keeps the focus
    caller.speak()
    assert caller.responses()[0]["audio"]["output"]["voice"] == "aiden"
    session = caller.events("session.updated")[-1]["session"]
    assert session["instructions"] == "Speak French."
    assert session["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 300
    expect(caller.questions.last).to_have_text(COUNT)
    silence.fill("400")
    caller.instruct("long " * 2000)
    expect(caller.notices).to_contain_text("The server refused the instructions")
    caller.instruct("Short.")
    expect(caller.notices).to_be_empty()


def test_nothing_typed_is_lost_and_nothing_unsent_is_answered(server, visit):
    caller = visit(server).start(KEY)
    caller.type("   ")
    caller.type(long := "x" * 72_000)
    expect(caller.notices).to_contain_text("Your message was not sent")
    expect(caller.message).to_have_value(long)
    assert not [event for event in caller.received if event["type"].startswith(("response", "conversation"))]

    caller.page.evaluate("for (typed.value of ['One.', 'Two.']) typing.requestSubmit()")
    expect(caller.questions).to_have_text(["One.", "Two."])
    assert caller.responses(2)[-1]["output"][0]["content"][0]["transcript"] == COUNT
    expect(caller.notices).to_be_empty()


def test_muting_and_one_call_after_another(server, visit):
    caller = visit(server).start(KEY)
    caller.press("Mute")
    expect(caller.status).to_have_text("Muted")
    caller.press("Mute")
    # The call ends as the turn appears, before its transcript.
    caller.page.evaluate("""new MutationObserver((_, observer) => {
        observer.disconnect();
        document.getElementById("call").click();
    }).observe(turns, { childList: true })""")
    caller.speak()
    expect(caller.questions).to_have_text(["the call ended before this was transcribed"])
    eventually(lambda: server.metric("omni_open_calls") == 0)
    expect(caller.start().page.locator(".user + .divider")).to_contain_text("New call")


def test_a_stopping_server_finishes_its_reply(visit):
    with omni_serve() as server:
        caller = visit(server).start()
        idle = visit(server).start()
        caller.instruct(PAUSE)
        caller.type("Count.")
        caller.events("response.output_audio.delta")
        server.process.terminate()
        for each in (idle, caller):
            expect(each.notices).to_contain_text("The server is stopping")
        [response] = caller.responses()
        assert (response["status"], response["audio_finish_reason"]) == ("incomplete", "audio_length")
        assert server.process.wait(20) == 0
    caller.press("Start call")
    expect(caller.notices).to_contain_text("The server cannot be reached")


def test_a_server_with_no_speech_and_no_turn_model_that_is_then_lost(visit, monkeypatch, tmp_path):
    monkeypatch.setenv("OMNI_TURN_MODEL", str(tmp_path / "missing.onnx"))
    with omni_serve("--text-only") as server:
        caller = visit(server).start()
        expect(caller.page.locator("#voice")).to_be_hidden()
        expect(caller.notices).to_contain_text("The server has no turn model")
        expect(caller.page.get_by_label("Silence, ms")).to_have_value("500")
        caller.type("Hello.")
        expect(caller.replies.last).to_contain_text(re.compile(r"First text [\d.]+ ms after you sent it.*Thinker"))
        caller.instruct(STALL)
        caller.type("Again.")
        expect(caller.replies).to_have_count(2)
        assert server.log.read_text().count("the turn model could not be loaded") == 1
    expect(caller.replies.last).to_contain_text("cut off by the end of the call")
    expect(caller.notices).to_contain_text("The connection was lost")
