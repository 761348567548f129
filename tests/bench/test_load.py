"""The load client: its player, the engine in process, and mock servers that speak each dialect."""

import asyncio
import base64
import contextlib
import json

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from bench import callers, history, load, soak
from bench.callers import Level, Workload
from bench.player import Player
from bench.support import media
from bench.workload import Lengths

pytestmark = pytest.mark.filterwarnings("ignore:.*random weights")

PIECES = (0.1, 4.0)  # seconds; the second is a longer line than aiohttp takes by default
SHORT = ["--question", "0.2", "--tokens", "3", "--frames", "5", "--vary", "0"]


def test_a_player_counts_the_time_that_it_had_nothing_to_play():
    player = Player(asked=10)
    for now, seconds in [(10.1, 0), (10.5, 0.25), (10.625, 0.25), (11.5, 1), (12.25, 1), (13.75, 1)]:
        player.receive(now, seconds)
    assert (player.first_audio, player.first_packet, player.speech) == (0.5, 0.25, 3.5)
    assert (player.gaps, player.silence, player.dry_at) == (2, 0.75, 14.75)


def event(delta, **rest):
    return f"data: {json.dumps({'choices': [{'index': 0, 'delta': delta}]} | rest)}\n\n"


def stream_of(dialect):
    words = {"content": "Some text, which is not speech."}
    yield ": a comment\n\n" + event({"role": "assistant"})
    for seconds in PIECES:
        samples = np.zeros(round(24_000 * seconds), np.float32)
        data = base64.b64encode(
            bytes(2 * len(samples)) if dialect == "runtime" else media.wav(samples, 24_000)
        ).decode()
        if dialect == "vllm-omni":
            yield event(words, modality="text") + event({"content": data}, modality="audio")
        else:
            yield event(words) + event({"audio": {"transcript": "Some"}}) + event({"audio": {"id": "a", "data": data}})
    yield 'data: {"choices": [], "usage": {}}\n\ndata: [DONE]\n\n'


def mock_server(lines, bodies, status=200):
    async def models(request):
        return web.json_response({"data": [{"id": "served"}]})

    async def complete(request):
        bodies.append(await request.json())
        response = web.StreamResponse(status=status, headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for line in lines:
            await response.write(line.encode())
        return response

    application = web.Application()
    application.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", complete)])
    return TestServer(application)


def run_against(mocks, *arguments):
    async def run():
        async with contextlib.AsyncExitStack() as stack:
            urls = [f"{name}={(await stack.enter_async_context(mock)).make_url('/')}" for name, mock in mocks.items()]
            return await asyncio.to_thread(load.main, ["--url", *urls, *SHORT, *arguments])

    return asyncio.run(run())


def runs(out, name="load"):
    return json.loads((out / f"{name}.json").read_text())["runs"]


def test_every_dialect_gets_the_same_requests_and_gives_the_same_figures(out):
    bodies = {"runtime": [], "vllm-omni": [], "sglang-omni": []}
    mocks = {dialect: mock_server(list(stream_of(dialect)), seen) for dialect, seen in bodies.items()}
    assert run_against(mocks, "--callers", "1", "2", "--requests", "3") == 0
    assert [(run["target"], run["level"]) for run in runs(out)] == [(d, f"{n} at once") for d in bodies for n in (1, 2)]
    for run in runs(out):
        assert (run["first_packet_ms"], run["reply_seconds"]) == pytest.approx((100, 4.1))
        assert run["speech_per_second"] == pytest.approx(3 * 4.1 / run["seconds"])
    ours, vllm, sglang = ({body["seed"]: json.dumps(body["messages"]) for body in seen} for seen in bodies.values())
    assert ours == vllm == sglang
    assert len(set(ours.values())) == len(bodies["runtime"]) == 9  # the warm-ups too are new to the server
    ours, vllm, sglang = (seen[0] for seen in bodies.values())
    assert (ours["model"], ours["min_tokens"], ours["max_audio_seconds"]) == ("served", 3, 0.4)
    assert [(stage["min_tokens"], stage["max_tokens"]) for stage in vllm["sampling_params_list"]] == [(3, 3), (5, 5)]
    assert (sglang["max_tokens"], sglang["talker_max_new_tokens"]) == (3, 5)
    assert (out / "load.png").exists()


@pytest.mark.parametrize(
    ("lines", "status", "cause"),
    [
        (["busy"], 429, "HTTP 429: busy"),
        (['data: {"error": {"message": "it broke"}}\n\n'], 200, "it broke"),
        (list(stream_of("runtime"))[:-1], 200, "ended before [DONE]"),
        (["data: [DONE]\n\n"], 200, "no speech"),
    ],
)
def test_a_failed_request_is_counted_and_gives_no_figure(out, capsys, lines, status, cause):
    assert run_against({"runtime": mock_server(lines, [], status)}, "--rate", "500", "--requests", "2") == 1
    [run] = runs(out)
    assert list(run["errors"].values()) == [2]
    assert "first_audio_ms" not in run
    assert cause in capsys.readouterr().out


def test_an_earlier_run_is_shown_beside_only_if_it_had_the_same_requests(out):
    def run(dialect, *arguments):
        return run_against({dialect: mock_server(list(stream_of(dialect)), [])}, "--callers", "1", *arguments)

    run("vllm-omni", "--name", "peer")
    run("runtime", "--beside", str(out / "peer.json"))
    assert [run["target"] for run in runs(out)] == ["vllm-omni", "runtime"]
    with pytest.raises(SystemExit, match="ran other requests"):
        load.main(["--beside", str(out / "peer.json")])


class Counting:
    def __init__(self, callers):
        self.live = self.most = 0
        self.together = asyncio.Barrier(callers)

    def prepare(self, *request):
        return request

    async def packets(self, request):
        self.live += 1
        self.most = max(self.most, self.live)
        await self.together.wait()
        yield 0.05
        self.live -= 1


@pytest.mark.parametrize("listen", [False, True])
def test_a_closed_loop_keeps_to_its_callers_and_listeners_hear_a_reply_out(listen):
    target = Counting(3)
    result = asyncio.run(callers.run(target, Workload(0.1, Lengths(1, 1)), Level(3, listen=listen), range(9)))
    assert (target.most, result["requests"]) == (3, 9)
    assert result["seconds"] >= 0.1 * listen


def test_lengths_vary_by_default_and_a_conversation_sends_its_history_again(out):
    bodies = []
    mocks = {"runtime": mock_server(list(stream_of("runtime")), bodies)}
    assert run_against(mocks, "--callers", "2", "--turns", "3", "--tokens", "36", "--vary", "0.5") == 0
    assert load._parse([]).vary == 0.5
    timed = sorted(bodies[2:], key=lambda body: body["seed"])
    assert [len(body["messages"]) for body in timed] == [1, 3, 5] * 4
    assert timed[2]["messages"][:3] == timed[1]["messages"]
    assert timed[3]["messages"] != timed[0]["messages"]
    lengths = {body["max_tokens"] for body in timed}
    assert len(lengths) > 6
    assert 18 <= min(lengths) < 36 < max(lengths) <= 54


def test_histories_return_only_with_the_host_tier(out):
    sizes = "--conversations 3 --seconds 12 --rounds 1 --option max_context=384 --option cache_tokens=384"
    assert history.main(["--model", "random:tiny", *sizes.split()]) == 0
    result = json.loads((out / "history.json").read_text())
    on_device, tiered, plain = (row["Cached"] for row in result["rows"])
    assert on_device > tiered > 150 > plain
    assert result["same_text"] == 3


def test_in_process(out):
    assert load.main(["--model", "random:tiny", "--option", "max_context=256", "--callers", "2", *SHORT]) == 0
    [run] = runs(out)
    assert run["reply_seconds"] == pytest.approx((5 * 1920 - 555) / 24_000)
    assert 2 < run["experts"]["thinker"]["touched"] <= 8


def test_a_soak_cancels_a_third_and_leaves_nothing_held(out):
    assert soak.main(["--model", "random:tiny", "--requests", "12", "--warm-up", "2"]) == 0
    last = json.loads((out / "soak.json").read_text())["rows"][-1]
    assert (last["Requests"], last["Cancelled"], last["Pages held"]) == (12, 4, 0)
