import numpy as np
import pytest

from tests.server.asking import CHAT, SPOKEN, lengths, user


def test_health_and_models(server, client):
    assert server.http.get("/health").json() == {"status": "ok"}
    assert [model.id for model in client.models.list()] == ["random:tiny"]
    assert client.models.retrieve("Qwen/Qwen3-Omni-30B-A3B-Instruct").voices == ["aiden", "chelsie", "ethan"]


def test_unknown_routes_get_error_objects(server):
    assert server.http.get("/v1/nothing").json()["error"]["code"] == "not_found"
    assert server.http.post("/v1/models").status_code == 405


def test_metrics_follow_a_spoken_reply(server):
    histograms = "first_audio_seconds", "first_token_seconds", "queue_seconds", "real_time_factor", "audio_gap_seconds"
    names = [f"omni_{name}_count" for name in histograms] + ["omni_audio_seconds_total", "omni_tokens_total"]
    before = np.array(list(map(server.metric, names)))
    usage = server.http.post(CHAT, json={"messages": user("A" * 100)} | SPOKEN | lengths(3, 5)).json()["usage"]
    tokens = usage["total_tokens"] + usage["prompt_tokens_details"]["cached_tokens"]
    assert list(map(server.metric, names)) - before == pytest.approx([1, 1, 1, 1, 1, 0.4, tokens], abs=0.03)
    assert server.metric("omni_cache_pages", model="thinker", state="cached") > 0
    hits = server.metric("omni_cache_hit_tokens_total", tier="device")
    server.http.post(CHAT, json={"messages": user("A" * 100)} | lengths(3, 5))
    assert server.metric("omni_cache_hit_tokens_total", tier="device") == hits + 96
    assert server.metric("omni_cache_hit_tokens_total", tier="host") == 0
