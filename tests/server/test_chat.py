import asyncio
import base64
import io
import json
import wave

import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from bench.support import media
from runtime.server.audio_ids import AudioIds
from runtime.server.context import serving_request
from runtime.server.errors import ApiError
from tests.server.asking import (
    CHAT,
    HELLO,
    RESPONSES,
    SPOKEN,
    assert_same_sound,
    b64,
    calling,
    decoded,
    lengths,
    refusal,
    saying,
    uri,
    user,
)

WAV = media.wav(media.sound(1))
PICTURE = media.picture_file(media.picture(64, 96))
QUESTION = user({"type": "input_audio", "input_audio": {"data": b64(WAV), "format": "wav"}})
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def spoken(form, voice="marin", **fields):
    audio = {"voice": voice, "format": form}
    return {"model": "gpt-audio", "messages": QUESTION, "audio": audio, "extra_body": lengths(6, 7)} | SPOKEN | fields


@pytest.fixture(scope="module")
def expected(omni):
    return omni.chat(QUESTION, voice="chelsie", **lengths(6, 7))


def test_text_is_the_python_apis(client, omni):
    reply = omni.chat(HELLO, voice=None, max_tokens=8, temperature=0.8, seed=5)
    answer = client.chat.completions.create(model="x", messages=HELLO, max_completion_tokens=8, temperature=0.8, seed=5)
    ChatCompletion.model_validate(answer.to_dict())
    [choice] = answer.choices
    assert (choice.message.content, choice.message.audio, choice.finish_reason) == (reply.text, None, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (reply.usage.prompt_tokens, 8)


def test_a_whole_spoken_reply_is_a_wav_file(client, expected):
    answer = client.chat.completions.create(**spoken("wav"))
    ChatCompletion.model_validate(answer.to_dict())
    message = answer.choices[0].message
    with wave.open(io.BytesIO(base64.b64decode(message.audio.data))) as file:
        assert file.getparams()[:4] == (1, 2, 24_000, len(expected.audio))
        assert_same_sound(file.readframes(-1), expected.audio)
    assert message.content == message.audio.transcript == expected.text
    assert answer.usage.completion_tokens_details.audio_tokens == 7


@pytest.mark.parametrize("form", ["pcm16", "wav"])
def test_streamed_audio_is_the_python_apis(client, expected, form):
    *chunks, last = client.chat.completions.create(**spoken(form, stream=True, stream_options={"include_usage": True}))
    deltas = [ChatCompletionChunk.model_validate(chunk.to_dict()).choices[0].delta.to_dict() for chunk in chunks]
    audio = [delta["audio"] for delta in deltas if "audio" in delta]
    pieces = [part["data"] for part in audio if "data" in part]
    assert len(pieces) > 1
    assert all(len(base64.b64decode(piece)) % 6 == 0 for piece in pieces[:-1])
    assert_same_sound(base64.b64decode("".join(pieces)), expected.audio)
    assert "".join(delta.get("content", "") for delta in deltas) == expected.text
    assert [sum(name in part for part in audio) for name in ("id", "expires_at")] == [1, 1]
    assert (last.choices, last.usage.prompt_tokens_details.audio_tokens) == ([], expected.usage.audio_tokens)


def test_the_stream_helper_joins_a_reply_sync_and_async(server, client, expected):
    with client.chat.completions.stream(**spoken("flac")) as stream:
        snapshots = [stream.until_done().current_completion_snapshot]

    async def ask():
        async with server.client(openai.AsyncOpenAI) as other:
            async with other.chat.completions.stream(**spoken("flac")) as stream:
                snapshots.append((await stream.until_done()).current_completion_snapshot)
            snapshots.append(await other.chat.completions.create(**spoken("flac")))
            assert [model.id async for model in other.models.list()] == ["random:tiny"]

    asyncio.run(ask())
    for snapshot in snapshots:
        message = snapshot.choices[0].message
        assert (message.role, message.audio.transcript) == ("assistant", expected.text)
        assert (message.audio.id.count("audio_"), message.audio.expires_at) == (1, snapshot.created + 3600)
        assert_same_sound(decoded(base64.b64decode(message.audio.data))[1], expected.audio)


def test_a_later_turn_may_name_its_audio_alone(server, client):
    first = client.chat.completions.create(**spoken("pcm16")).choices[0].message

    def follow(turn):
        messages = [*QUESTION, {"role": "assistant"} | turn, *HELLO]
        return server.http.post(CHAT, json={"messages": messages} | lengths(4))

    by_id, by_text = follow({"audio": {"id": first.audio.id}}).json(), follow({"content": first.content}).json()
    assert by_id["choices"] == by_text["choices"] == follow(first.model_dump()).json()["choices"]
    assert by_id["usage"]["prompt_tokens"] == by_text["usage"]["prompt_tokens"]
    assert by_text["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    assert refusal(follow({"audio": {"id": "audio_0"}}))["param"] == "messages[1].audio.id"


@serving_request()
def test_the_oldest_spoken_turns_make_room():
    turns = AudioIds(most_bytes=100_000)
    for number in range(1000):
        turns.keep(str(number), "")
    assert turns.restore([{"audio": {"id": "999"}}])[0]["content"] == ""
    with pytest.raises(ApiError, match="expired"):
        turns.restore([{"audio": {"id": "700"}}])


@pytest.fixture(scope="module")
def clip():
    return media.video_file(media.numbered_frames(8), soundtrack=media.sound(1))


def test_every_kind_of_input_in_every_dialect(server, omni, clip):
    messages = user(
        {"type": "input_audio", "input_audio": {"data": uri(WAV), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": uri(WAV)}},
        {"type": "image_url", "image_url": {"url": uri(PICTURE), "detail": "auto"}},
        {"type": "video_url", "video_url": {"url": uri(clip)}},
        {"type": "video", "video": [uri(PICTURE)] * 4},
        {"type": "text", "text": "What happens?"},
    )
    reply = omni.chat(messages, voice=None, **lengths(4))
    answer = server.http.post(CHAT, json={"messages": messages} | lengths(4)).json()
    assert answer["choices"][0]["message"]["content"] == reply.text
    for name in ("audio_tokens", "image_tokens", "video_tokens"):
        assert answer["usage"]["prompt_tokens_details"][name] == getattr(reply.usage, name) > 0


def test_vllms_processor_arguments(server, clip):
    def used(beside=None, **arguments):
        messages = user({"type": "video_url", "video_url": {"url": uri(clip)}})
        body = {"messages": messages, "max_tokens": 1, "mm_processor_kwargs": arguments} | (beside or {})
        return server.http.post(CHAT, json=body).json()["usage"]["prompt_tokens_details"]

    usual, changed = used(use_audio_in_video=True), used(use_audio_in_video=False, min_pixels=1024, max_pixels=4096)
    assert usual["audio_tokens"] > changed["audio_tokens"] == 0
    assert usual["video_tokens"] > changed["video_tokens"] > 0
    fewer = used({"use_audio_in_video": False, "media_io_kwargs": {"video": {"num_frames": 2}}})
    assert (fewer["audio_tokens"], fewer["video_tokens"]) == (0, usual["video_tokens"] // 2)
    assert used({"media_io_kwargs": {"video": {"num_frames": -1, "fps": 100}}})["video_tokens"] > usual["video_tokens"]


def test_vllms_speaker_and_stages(server, omni):
    stages = [
        {"temperature": 0.4, "top_k": 5, "max_tokens": 5, "seed": 42, "stop_token_ids": [omni.config.tokens.im_end]},
        {"temperature": 0.5, "top_k": 9, "min_tokens": 4, "max_tokens": 4, "seed": 42, "detokenize": False},
        {"temperature": 0.0, "top_k": -1, "max_tokens": 65536, "seed": 42, "repetition_penalty": 1.1},
    ]
    body = {"messages": HELLO, "speaker": "Aiden", "sampling_params_list": stages}
    audio = server.http.post(CHAT, json=body).json()["choices"][0]["message"]["audio"]
    talker = {"talker_temperature": 0.5, "talker_top_k": 9, "min_audio_seconds": 0.32, "max_audio_seconds": 0.32}
    reply = omni.chat(HELLO, voice="aiden", temperature=0.4, top_k=5, max_tokens=5, seed=42, **talker)
    assert audio["transcript"] == reply.text
    assert_same_sound(decoded(base64.b64decode(audio["data"]))[1], reply.audio)


def test_vllms_stream_has_a_file_in_each_audio_chunk(scripted):
    asked = spoken("wav", messages=saying("Hi", " you"), extra_body={"seed": 1, "max_audio_seconds": 0.5})
    with scripted.client() as client:
        whole = client.chat.completions.create(**asked).choices[0].message.audio.data
        chunks = list(client.chat.completions.create(**asked, stream=True))
    text, audio = ([c.choices[0].delta.content or "" for c in chunks if c.modality == m] for m in ("text", "audio"))
    assert "".join(text) == "Hi you"
    samples = np.frombuffer(decoded(base64.b64decode(whole))[1], "<i2") / 32767
    assert_same_sound(b"".join(decoded(base64.b64decode(piece))[1] for piece in audio), samples)


def test_tool_calls_and_their_results(scripted):
    written = "\n".join(["One moment.", *calling("Oslo"), *calling("Lima")])  # a grammar knows only the real tokens
    asked = {"model": "x", "messages": saying(*written), "tools": TOOLS, "max_tokens": 200}
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with scripted.client() as client:
        whole = client.chat.completions.create(**asked)
        with client.chat.completions.stream(**asked | {"tools": strict}) as stream:
            streamed = stream.get_final_completion()
        for [choice] in (whole.choices, streamed.choices):
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
            assert [json.loads(c.function.arguments)["city"] for c in choice.message.tool_calls] == ["Oslo", "Lima"]

        single = client.chat.completions.create(**asked, parallel_tool_calls=False).choices[0].message
        chunks = client.chat.completions.create(**asked, parallel_tool_calls=False, stream=True)
        assert len(single.tool_calls) == sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) == 1
        assert client.chat.completions.create(**asked, tool_choice="none").choices[0].message.tool_calls is None

        result = {"role": "tool", "tool_call_id": single.tool_calls[0].id, "content": "Rain", "script": ["Wet."]}
        last = client.chat.completions.create(**asked | {"messages": [*HELLO, single, result]}).choices[0]
        assert (last.finish_reason, last.message.content) == ("stop", "Wet.")


def test_a_forced_call_keeps_to_its_schema_after_spoken_words(scripted):
    sky = {"type": "object", "properties": {"sky": {"enum": ["sun", "rain"]}}, "required": ["sky"]}
    strict = {"name": "note", "strict": True, "parameters": sky | {"additionalProperties": False}}
    tools = [*TOOLS, {"type": "function", "function": strict}]
    named = {"type": "function", "function": {"name": "note"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        body = {"messages": saying(*"Wait.<"), "tools": tools, "tool_choice": choice, "max_tokens": 99}
        body["max_audio_seconds"] = 0.16
        [answer] = scripted.http.post(CHAT, json=body | SPOKEN).json()["choices"]
        [call] = answer["message"]["tool_calls"]
        assert (answer["finish_reason"], answer["message"]["audio"]["transcript"]) == ("tool_calls", "Wait.")
        assert call["function"]["name"] == "note"
        assert json.loads(call["function"]["arguments"]) in ({"sky": "sun"}, {"sky": "rain"})


def test_json_is_spoken_only_by_a_named_voice(server):
    form = {"type": "json_schema", "json_schema": {"name": "sky", "schema": {"enum": ["sun", "rain"]}}}
    body = {"messages": HELLO, "response_format": form, "max_audio_seconds": 0.16} | SPOKEN
    assert '"audio":' not in server.http.post(CHAT, json=body | {"stream": True}).text
    message = server.http.post(CHAT, json=body | {"voice": "ethan"}).json()["choices"][0]["message"]
    assert json.loads(message["audio"]["transcript"]) in ("sun", "rain")


def test_a_schema_that_cannot_be_honoured_is_named_as_the_client_wrote_it(server):
    form = {"name": "n", "schema": {"type": "array", "uniqueItems": True}}
    chat = {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": form}}
    responses = {"input": "Hi", "text": {"format": {"type": "json_schema"} | form}}
    for path, body, param in ((CHAT, chat, "response_format"), (RESPONSES, responses, "text.format")):
        message = refusal(server.http.post(path, json=body | {"stream": True}))["message"]
        assert message.startswith(param)
        assert "uniqueItems" in message


def test_reasoning(scripted):
    asked = {"model": "x", "messages": saying("<think>", "h", "m", "</think>", "Yes")}
    with scripted.client() as client:
        whole = client.chat.completions.create(**asked, extra_body={"enable_thinking": True})
        with client.chat.completions.stream(**asked) as stream:
            for answer in (whole, stream.get_final_completion()):
                assert (answer.choices[0].message.reasoning_content, answer.choices[0].message.content) == ("hm", "Yes")
                assert answer.choices[0].message.reasoning == "hm"
    assert whole.usage.completion_tokens_details.reasoning_tokens == 2
    for stream in (False, True):
        response = scripted.http.post(CHAT, json=asked | {"enable_thinking": False, "stream": stream})
        assert refusal(response)["param"] == "enable_thinking"


def test_an_effort_of_none_closes_the_reasoning_of_a_model_that_reasons(scripted):
    script = {"open": ["<think>", "hm", "</think>", "Yes"], "closed": ["No"]}
    for effort, expected in (("none", (None, "No")), ("high", ("hm", "Yes"))):
        body = {"messages": [HELLO[0] | {"script": script}], "reasoning_effort": effort}
        message = scripted.http.post(CHAT, json=body).json()["choices"][0]["message"]
        assert (message.get("reasoning"), message["content"]) == expected


def test_several_choices(client, omni):
    replies = [omni.chat(HELLO, voice=None, temperature=1, **lengths(5) | {"seed": seed}) for seed in (3, 4, 5)]
    asked = {"model": "x", "messages": HELLO, "n": 3, "temperature": 1, "extra_body": lengths(5)}
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for answer in (streamed, client.chat.completions.create(**asked)):
        said = [(choice.index, choice.message.role, choice.message.content) for choice in answer.choices]
        assert said == [(index, "assistant", reply.text) for index, reply in enumerate(replies)]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (replies[0].usage.prompt_tokens, 15)


def test_verbosity_is_a_line_of_the_system_message(server):
    def answer(system, **fields):
        messages = [{"role": "system", "content": system}] * bool(system) + HELLO
        return server.http.post(CHAT, json={"messages": messages, "logprobs": True} | lengths(2) | fields).json()

    for asked, spelt in [
        (answer("", verbosity="low"), answer("Keep your answers brief.")),
        (answer("Be kind.", verbosity="high"), answer("Be kind.\n\nAnswer in full detail.")),
    ]:
        assert asked["choices"][0]["message"] == spelt["choices"][0]["message"]
        assert asked["usage"]["prompt_tokens"] == spelt["usage"]["prompt_tokens"]


def test_vllms_and_sglangs_fields_reach_the_model(server, omni):
    begun = [*HELLO, {"role": "assistant", "content": "Once"}]
    options = {"continue_final_message": True, "min_p": 0.5, "temperature": 1, "skip_special_tokens": False}
    options |= {"max_tokens": 8, "seed": 1}
    options["stop_token_ids"] = omni.chat(begun, voice=None, **options).token_ids[3:4]
    reply = omni.chat(begun, voice=None, **options)
    answer = server.http.post(CHAT, json={"messages": begun, "add_generation_prompt": False} | options).json()
    assert (answer["choices"][0]["message"]["content"], answer["choices"][0]["finish_reason"]) == (reply.text, "stop")
    assert answer["usage"]["prompt_tokens"] == reply.usage.prompt_tokens

    spoken = {"messages": HELLO, "talker_max_new_tokens": 3, "min_audio_seconds": 0.24} | lengths(2) | SPOKEN
    assert server.http.post(CHAT, json=spoken).json()["usage"]["completion_tokens_details"]["audio_tokens"] == 3


def test_both_endings_are_reported_and_audio_alone_asks_for_speech(server):
    body = {"messages": HELLO, "audio": {"voice": "ethan"}} | lengths(2, 2)
    last = json.loads(server.http.post(CHAT, json=body | {"stream": True}).text.split("data: ")[-2])
    for [choice] in (last["choices"], server.http.post(CHAT, json=body).json()["choices"]):
        assert (choice["text_finish_reason"], choice["audio_finish_reason"]) == ("length", "audio_length")


def test_logprobs(client, omni):
    reply = omni.chat(HELLO, voice=None, logprobs=2, **lengths(5))
    asked = {"model": "x", "messages": HELLO, "logprobs": True, "top_logprobs": 2, "extra_body": lengths(5)}
    parts = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**asked, stream=True)]
    streamed = [token for part in parts if part for token in part.content]
    for tokens in (streamed, client.chat.completions.create(**asked).choices[0].logprobs.content):
        assert [bytes(token.bytes) for token in tokens] == [token.utf8 for token in reply.logprobs]
        best = [top.logprob for token in tokens for top in token.top_logprobs]
        assert best == pytest.approx([top.logprob for token in reply.logprobs for top in token.top], abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 17}, "n"),
        ({"n": 2} | SPOKEN, "n"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"use_audio_in_video": True, "mm_processor_kwargs": {"use_audio_in_video": False}}, "use_audio_in_video"),
        ({"reasoning_effort": "none", "enable_thinking": True}, "enable_thinking"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}}, "tool_choice"),
        ({"store": True}, "store"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"enable_thinking": True}, "enable_thinking"),
        (
            {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}},
            "chat_template_kwargs.enable_thinking",
        ),
        ({"voice": "ethan", "speaker": "aiden"}, "voice"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"fetch": "any"}, "fetch"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "mm_processor_kwargs.do_resize"),
        ({"sampling_params_list": [{}, {"stop_token_ids": [1]}]} | SPOKEN, "sampling_params_list[1].stop_token_ids"),
        ({"sampling_params_list": [{"seed": 1}, {"seed": 2}]} | SPOKEN, "sampling_params_list[1].seed"),
        ({"min_audio_seconds": 1e5} | SPOKEN, "min_audio_seconds"),
    ],
)
def test_what_cannot_be_honoured_is_named(server, fields, param):
    error = refusal(server.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields))
    assert error["param"] == param
    assert error["message"].startswith(param)


def test_defaults_that_clients_spell_out_are_taken(server):
    spelt = {"n": 1, "logit_bias": {}, "response_format": {"type": "text"}, "store": False, "tools": [], "stop": None}
    body = {"messages": HELLO, "max_tokens": 2, "user": "u", "enable_thinking": False, "web_search_options": None}
    assert server.http.post(CHAT, json=body | spelt | {"stream": True}).text.endswith("data: [DONE]\n\n")


def test_values_that_ask_for_nothing_change_nothing(server):
    spelt = {"min_p": 0, "reasoning_effort": "none", "verbosity": "medium", "ignore_eos": False, "stop_token_ids": []}
    spelt |= {"prompt_cache_options": {"mode": "implicit", "ttl": "30m"}, "media_io_kwargs": {}, "functions": []}
    spelt |= {"continue_final_message": False, "add_generation_prompt": True, "skip_special_tokens": True}
    plain, full = (server.http.post(CHAT, json={"messages": HELLO} | lengths(4) | more).json() for more in ({}, spelt))
    assert (full["choices"], full["usage"]["prompt_tokens"]) == (plain["choices"], plain["usage"]["prompt_tokens"])


def test_an_unknown_voice_or_format_lists_the_choices(client):
    with pytest.raises(openai.BadRequestError, match=r"audio\.voice.*aiden.*alloy"):
        client.chat.completions.create(**spoken("wav", voice="hal"))
    with pytest.raises(openai.BadRequestError, match=r"audio\.format.*mp3.*pcm16"):
        client.chat.completions.create(**spoken("midi"))
