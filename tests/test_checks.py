"""Each check in tests/support passes sound code and catches a planted fault."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.errors import InterpreterError

from bench.support import checkpoint
from bench.support.checkpoint import picture, sound, turn, video
from bench.support.poison import PoisonedMemory
from bench.support.replay import CaptureError, RecordedGraph
from runtime.loading.presets import preset_config, preset_json
from runtime.models.mel import LogMel


@triton.jit
def add_kernel(x, y, out, loads, stores, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    gdc_wait()
    total = tl.load(x + lanes, lanes < loads) + tl.load(y + lanes, lanes < loads)
    gdc_launch_dependents()
    tl.store(out + lanes, total, lanes < stores)


@triton.jit
def choose_kernel(x, y, out, split, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(tl.where(lanes < split, x + lanes, y + lanes - split)))


@triton.jit
def dot_kernel(x, y, out, repeats, PRECISION: tl.constexpr):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(repeats):
        total = tl.dot(tl.load(x + square), tl.load(y + square), total, input_precision=PRECISION)
    tl.store(out + square, total)


@triton.jit
def sort_kernel(x, out):
    tl.store(out + tl.arange(0, 32), tl.sort(tl.load(x + tl.arange(0, 32))))


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class TestInterpreter:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_sums_round_to_the_nearest_bfloat16(self, dtype):
        (x, y), out = noise(2, 64, dtype=dtype), torch.empty(64, dtype=torch.bfloat16)
        in_another_thread(lambda: add_kernel[(1,)](x, y, out, 64, 64, BLOCK=64, launch_pdl=True))
        assert torch.equal(out, (x + y).bfloat16())

    def test_bfloat16_sorts_by_value(self):
        x, out = noise(32, dtype=torch.bfloat16), torch.empty(32, dtype=torch.bfloat16)
        sort_kernel[(1,)](x, out)
        assert torch.equal(out, x.sort().values)

    @pytest.mark.parametrize(
        ("dtype", "precision", "exact"),
        [(torch.bfloat16, "tf32", True), (torch.float32, "ieee", True), (torch.float32, "tf32", False)],
    )
    def test_dot_has_the_precision_of_a_gpu(self, dtype, precision, exact):
        (x, y), out = noise(2, 16, 16, dtype=dtype), torch.empty(16, 16)
        dot_kernel[(1,)](x, y, out, 2, PRECISION=precision)
        error = (out - 2 * x.float() @ y.float()).abs().max()
        assert error < 1e-5 if exact else 1e-3 < error < 1e-1

    @pytest.mark.parametrize(("loads", "stores", "access"), [(6, 5, "load"), (5, 6, "store")])
    def test_one_element_too_many_is_caught(self, loads, stores, access):
        x, y, out = torch.zeros(3, 8)[:, :5]
        with pytest.raises(InterpreterError, match=f"out-of-bounds {access} of 1 elements"):
            add_kernel[(1,)](x, y, out, loads, stores, BLOCK=8)

    def test_a_load_across_two_tensors_is_checked_lane_by_lane(self):
        (x, y), out = noise(2, 8)[:, :4], torch.empty(8)
        choose_kernel[(1,)](x, y, out, 4, BLOCK=8)
        assert torch.equal(out, torch.cat([x, y]))
        with pytest.raises(InterpreterError, match="out-of-bounds load"):
            choose_kernel[(1,)](x, y, out, 5, BLOCK=8)

    def test_masked_lanes_with_no_default_are_poisoned(self):
        x, y, out = torch.zeros(3, 8)
        add_kernel[(1,)](x, y, out, 5, 8, BLOCK=8)
        assert out.isnan().tolist() == [False] * 5 + [True] * 3


class TestReplay:
    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_capture_changes_nothing_and_replay_equals_eager(self, mode):
        def step(state, table):
            rows = torch.empty(4, dtype=torch.int64)
            add_kernel[(1,)](state, state, rows, 4, 4, BLOCK=4)
            state.add_(1)
            table[:, 0] = 2.0
            table.index_copy_(0, rows[:1], table[1:2] * 3)
            keys = table[rows].reshape(1, 1, 4, 16)
            attended = torch.nn.functional.scaled_dot_product_attention(keys, keys, keys)
            return torch.nn.functional.linear(attended, table).max(-1).values + torch.arange(4)

        with mode():
            eager, recorded = ((torch.arange(4), noise(16, 16)) for _ in range(2))
            graph = RecordedGraph()
            output = graph.capture(lambda: step(*recorded))
            assert output.isnan().all()
            for _ in range(3):
                torch.testing.assert_close(recorded, eager, rtol=0, atol=0)
                in_another_thread(graph.replay)
                assert torch.equal(output, step(*eager))

    def test_python_values_and_addresses_are_frozen(self):
        host = {"count": 2, "x": torch.ones(4)}
        out, graph = torch.zeros(4), RecordedGraph()
        graph.capture(lambda: add_kernel[(1,)](host["x"], host["x"] * host["count"], out, 4, host["count"], BLOCK=4))
        host.update(count=4, x=torch.zeros(4))
        graph.replay()
        assert out.tolist() == [3, 3, 0, 0]

    def test_uninitialised_memory_is_poisoned_on_every_replay(self):
        graph = RecordedGraph()
        output = graph.capture(lambda: torch.empty(4).add_(1))
        output.zero_()
        graph.replay()
        assert output.isnan().all()

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            (lambda x: x[0].item(), "host sync"),
            (lambda x: 1 if x.any() else 0, "host sync"),
            (lambda x: x.tolist(), "host sync"),
            (lambda x: x.cpu(), "host sync"),
            (lambda x: x[x > 0], "host sync"),
            (lambda x: x.nonzero(), "host sync"),
            (lambda x: x.repeat_interleave(x), "host sync"),
            (lambda x: x + torch.tensor(1), "Python data"),
            (lambda x: x[[0, 2]], "Python data"),
            (lambda x: x.__setitem__(0, 1), "Python data"),
            (lambda x: x.__setitem__(x, 1), "Python data"),
            (lambda x: x + torch.rand(4), "random numbers"),
        ],
    )
    def test_what_a_graph_cannot_hold_is_refused(self, fault, message):
        x = torch.arange(4)
        with pytest.raises(CaptureError, match=message):
            RecordedGraph().capture(lambda: fault(x))


class TestPoisonedMemory:
    @pytest.mark.parametrize("call", [torch.fft.rfft, lambda x: torch.nn.functional.linear(x, torch.ones(3, 8))])
    def test_an_unwritten_row_may_not_reach_a_library(self, call):
        with torch.inference_mode(), PoisonedMemory():
            rows = torch.empty(2, 8)
            rows[0] = 1
            call(rows[:1])
            with pytest.raises(FloatingPointError):
                call(rows)

    def test_mel_pads_its_batch_of_frames_with_finite_values(self):
        with PoisonedMemory():
            assert LogMel(preset_config("random:tiny").audio, torch.device("cpu"))(noise(16_000)).isfinite().all()


@pytest.fixture(scope="module", params=[checkpoint.tiny_json, checkpoint.unlike_json])
def reference(request):
    return request.param(), checkpoint.make_reference(request.param())


def speak(config, model):
    turns = [turn("user", sound(1.2), picture(64, 96), "Why?", video(4, 64, 64))]
    inputs = checkpoint.processor_inputs(config, turns, fps=1.7)
    return checkpoint.reference_run(model, inputs, thinker_max_new_tokens=4, talker_max_new_tokens=5)


class TestCheckpoint:
    def test_names_and_shapes_are_the_published_ones(self, hub_files):
        with torch.device("meta"):
            tensors = checkpoint.hub_tensors(checkpoint.build_model(preset_json("random:30b")))

        def without_indices(name):
            return re.sub(r"\b(\d+|N|E)\b", "#", name)

        published = Counter()
        for line in (hub_files / "tensors.txt").read_text().splitlines():
            name, shape, count = re.fullmatch(r"(\S+) (\[.*\]) x(\d+)", line).groups()
            published[without_indices(name), shape] += int(count)
        assert Counter((without_indices(name), str(list(t.shape))) for name, t in tensors.items()) == published

    def test_transformers_reads_the_files_back(self, reference, tmp_path):
        config, model = reference
        checkpoint.save_in_hub_layout(model, config, tmp_path)
        loaded = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    def test_every_tensor_is_random_and_the_waveform_is_lively(self, reference):
        config, model = reference
        assert all(weight.std() > 1e-3 for weight in model.parameters() if weight.numel() > 1)
        waveform = speak(config, model).waveform
        assert waveform.std() > 0.05
        assert (waveform.abs() == 1).float().mean() < 1e-3

    @pytest.mark.parametrize(
        ("name", "margin"),
        [
            ("thinker.model.layers.0.mlp.gate", "router_margin"),
            ("talker.model.layers.0.mlp.gate", "router_margin"),
            ("thinker.lm_head", "logit_margin"),
            ("talker.codec_head", "logit_margin"),
            ("talker.code_predictor.lm_head.1", "logit_margin"),
        ],
    )
    def test_a_planted_tie_shows_in_the_margins(self, name, margin):
        config = checkpoint.tiny_json()
        model = checkpoint.make_reference(config)
        assert getattr(speak(config, model), margin) > 1e-5
        model.get_submodule(name).weight.zero_()
        assert getattr(speak(config, model), margin) == 0
