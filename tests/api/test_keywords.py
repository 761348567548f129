"""The keyword classes against the records that hold their defaults, and the parts that all layers share."""

import subprocess
import sys
from dataclasses import fields

from runtime import CallOptions, ChatOptions, LruCache, TextOptions
from runtime.features.live.settings import CallSettings
from runtime.inputs.options import InputOptions
from runtime.kernels.sampling import SamplingParams
from runtime.keywords import MediaOptions


def test_every_setting_has_its_keyword():
    assert {field.name for field in fields(InputOptions)} == set(MediaOptions.__annotations__)
    own = CallOptions.__annotations__.keys() - ChatOptions.__annotations__.keys()
    assert {field.name for field in fields(CallSettings)} - {"options", "inputs"} == own
    assert set(SamplingParams._fields) <= set(TextOptions.__annotations__)


def test_the_flags_are_made_without_torch():
    program = "import sys; from runtime.cli import build_parser; build_parser(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_cached_value_expires_though_it_is_used(monkeypatch):
    clock = type("Clock", (), {"now": 0, "monotonic": classmethod(lambda clock: clock.now)})
    monkeypatch.setattr("runtime.lru.time", clock)
    cache = LruCache(lifetime=10)
    cache.put("key", "value")
    clock.now = 9
    assert cache.get("key") == "value"
    clock.now = 10
    assert cache.get("key") is None
