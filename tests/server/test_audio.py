import asyncio
import base64
import json
import typing
import zlib

import httpx
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionTextDoneEvent, TranscriptionVerbose, speech_create_params
from starlette.testclient import TestClient

from bench.support import media, models, speech
from runtime.server.app import create_app
from runtime.server.errors import ApiError
from runtime.server.routes.speech import MAX_CHARACTERS
from runtime.server.settings import Settings
from runtime.server.voices import choose_voice
from tests.server.asking import CHAT, HELLO, SPOKEN, assert_same_sound, decoded, refusal

TEXT = "Good morning."
OPTIONS = {"seed": 2, "min_audio_seconds": 0.8, "max_audio_seconds": 0.8}
SPEECH = {"model": "tts-1", "input": TEXT, "voice": "fable", "extra_body": OPTIONS}
RECORDING = media.wav(np.concatenate([speech.babble(1), np.zeros(3 * speech.RATE, np.float32), speech.babble(1, 1)]))
UPLOAD = {"model": "whisper-1", "file": ("talk.wav", RECORDING)}


@pytest.fixture(scope="module")
def said(omni):
    return omni.speak(TEXT, voice="aiden", **OPTIONS).reply().audio


@pytest.fixture(scope="module")
def heard(omni):
    transcript = omni.transcribe(RECORDING)
    assert len(transcript.segments) == 2
    return transcript


def test_bare_speech_is_the_python_apis(client, said):
    with client.audio.speech.with_streaming_response.create(**SPEECH, response_format="pcm", speed=1) as response:
        assert response.headers["transfer-encoding"] == "chunked"
        assert_same_sound(response.read(), said)


@pytest.mark.parametrize(("form", "codec"), [("wav", "pcm_s16le"), ("flac", "flac")])
def test_lossless_formats(client, said, form, codec):
    name, pcm = decoded(client.audio.speech.create(**SPEECH, response_format=form).content)
    assert name == codec
    assert_same_sound(pcm, said)


@pytest.mark.parametrize(("form", "codec"), [(openai.omit, "mp3"), ("opus", "opus"), ("aac", "aac")])
def test_lossy_formats(client, said, form, codec):
    name, pcm = decoded(client.audio.speech.create(**SPEECH, response_format=form).content)
    ours = np.frombuffer(pcm, "<i2") / 32767
    assert name == codec
    assert 0 <= len(ours) - len(said) < 2400  # a codec's delay and its last frame
    assert np.correlate(ours, said).max() > 0.8 * np.linalg.norm(ours) * np.linalg.norm(said)


def test_speech_as_events_with_instructions(client, omni):
    response = client.audio.speech.create(**SPEECH, response_format="pcm", stream_format="sse", instructions="Slowly.")
    *lines, end = response.text.split()[1::2]
    *deltas, done = map(json.loads, lines)
    reply = omni.speak(TEXT, voice="aiden", instruction="Slowly.", **OPTIONS).reply()
    assert_same_sound(b"".join(base64.b64decode(delta["audio"]) for delta in deltas), reply.audio)
    assert (done["type"], done["usage"]["output_tokens"], end) == ("speech.audio.done", len(reply.token_ids), "[DONE]")


def test_a_client_can_tell_that_speech_was_cut(server):
    path, body = "/v1/audio/speech", {"input": "a", "response_format": "pcm", "min_audio_seconds": 5.2}
    done = server.http.post(path, json=body | {"stream_format": "sse"}).text.split()[-3]
    whole = server.http.post(path, json=body | {"stream": False})
    assert json.loads(done)["finish_reason"] == whole.headers["x-finish-reason"] == "speech_cap"
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        server.http.post(path, json=body)


def test_every_voice_in_the_sdk_has_one_of_ours(omni):
    names = [name for kind in typing.get_args(speech_create_params.Voice) for name in typing.get_args(kind)]
    assert {choose_voice(name, omni.voices) for name in names} == set(omni.voices)
    with pytest.raises(ApiError, match="without speech"):
        choose_voice(None, [])


@pytest.mark.parametrize(
    "fields", [{"speed": 2}, {"input": " "}, {"input": "a" * (MAX_CHARACTERS + 1)}, {"voice": "x"}]
)
def test_bad_speech_requests(server, fields):
    assert [refusal(server.http.post("/v1/audio/speech", json={"input": TEXT} | fields))["param"]] == list(fields)


def test_transcription_formats(client, heard):
    create = client.audio.transcriptions.create
    plain = Transcription.model_validate(create(**UPLOAD).to_dict())
    assert (plain.text, plain.usage.input_token_details.audio_tokens) == (heard.text, heard.usage.audio_tokens)
    for form in ("text", "srt", "vtt"):
        assert create(**UPLOAD, response_format=form) == heard.render(form)
    verbose = create(**UPLOAD, response_format="verbose_json", timestamp_granularities=["segment"])
    assert verbose.duration == 5
    assert [(s.start, s.end, s.text) for s in verbose.segments] == [(s.start, s.end, s.text) for s in heard.segments]


def test_verbose_segments_have_true_scores(server, omni):
    options = {"temperature": 0.5, "seed": 1, "max_tokens": 6}
    form = {"response_format": "verbose_json"} | options
    answer = server.http.post("/v1/audio/transcriptions", data=form, files={"file": RECORDING})
    segments = TranscriptionVerbose.model_validate_json(answer.content, strict=True).segments
    assert len(segments) == 2
    for ours, segment in zip(segments, omni.transcribe(RECORDING, logprobs=0, **options).segments, strict=True):
        assert ours.avg_logprob == pytest.approx(np.mean([t.logprob for t in segment.details.logprobs]), abs=1e-4)
        assert ours.no_speech_prob == pytest.approx(1 - segment.details.speech_probability)
        assert 0 < ours.no_speech_prob < 1
        assert (omni.tokenizer.decode(ours.tokens), ours.temperature) == (segment.text, 0.5)
        assert ours.seek == pytest.approx(100 * segment.start, abs=0.5)
        assert ours.compression_ratio == len(ours.text.encode()) / len(zlib.compress(ours.text.encode()))


def test_a_prompt_adds_to_the_instruction(client, omni):
    ours = client.audio.transcriptions.create(**UPLOAD, language="de", prompt="Zoë", keywords=["Oslo", "Lima"])
    expected = omni.transcribe(RECORDING, prompt="Context: Zoë Oslo, Lima\nTranscribe the German audio into text.")
    assert (ours.text, ours.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of translations, in the SDK
def test_the_async_client(server, client, omni, said, heard):
    translated = omni.transcribe(RECORDING, translate_to="en").text
    assert client.audio.translations.create(**UPLOAD).text == translated != heard.text

    async def ask():
        async with server.client(openai.AsyncOpenAI) as other:
            assert_same_sound((await other.audio.speech.create(**SPEECH, response_format="pcm")).content, said)
            assert (await other.audio.translations.create(**UPLOAD)).text == translated
            return [event async for event in await other.audio.transcriptions.create(**UPLOAD, stream=True)]

    *deltas, done = asyncio.run(ask())
    assert "".join(event.delta for event in deltas) == heard.text
    assert TranscriptionTextDoneEvent.model_validate(done.to_dict()).text == heard.text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"language": "?"}, "language"),
        ({"file": ("a.wav", b"no sound here"), "stream": True}, "known format"),
    ],
)
def test_bad_transcription_requests(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.audio.transcriptions.create(**UPLOAD | fields)


@pytest.mark.parametrize("loading", [{"speech_only": True}, {"enable_audio_output": False}])
def test_a_model_with_parts_left_out_refuses_only_what_needs_them(loading):
    with (
        models.load("random:tiny", **loading) as omni,
        TestClient(create_app(omni, Settings()), "http://localhost") as http,
    ):
        spoken = http.post("/v1/audio/speech", json={"input": TEXT} | OPTIONS)
        written = http.post(CHAT, json={"messages": HELLO, "max_tokens": 1})
        assert (spoken.status_code, written.status_code) == ((200, 400) if omni.speech_only else (400, 200))
        refusal(http.post(CHAT, json={"messages": HELLO} | SPOKEN))
