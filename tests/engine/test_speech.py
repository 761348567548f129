"""Streamed speech against one pass of transformers' Code2Wav, and what the Talker is given to say."""

import pytest
import torch

from bench.support import models
from bench.support.checkpoint import processor_inputs, turn
from runtime._core import PlanField, StepKind
from runtime.kernels.history import Packets
from tests.engine.traffic import watched_steps


@pytest.fixture(scope="module", params=["tiny", "unlike"])
def vocoders(request):
    with models.load(request.param) as omni:
        return omni._engine.model.speech, models.saved(request.param).reference.code2wav


@pytest.mark.parametrize(("total", "packet"), [(1, 1), (1, 4), (80, 1), (300, 4), (300, 25), (301, 4), (301, 25)])
@torch.inference_mode()
def test_packets_equal_one_pass(vocoders, total, packet):
    speech, reference = vocoders
    shape = (1, total + packet, speech.config.codebooks)
    codes = torch.randint(speech.config.mtp_vocab, shape, generator=torch.Generator().manual_seed(total))
    state, pieces = speech.code2wav.new_state(2, packet), []
    for stale in (state.cache, *(history.tails for history in state.histories)):
        stale.fill_(float("nan"))
    for number, done in enumerate(range(0, total, packet)):
        count = min(packet, total - done)
        packets = Packets(*torch.tensor([[1], [done], [count], [number % 2]], dtype=torch.int32))
        samples = speech.code2wav(codes[:, done : done + packet].int(), state, packets)[0]
        pieces.append(samples[: count * speech.config.code2wav.frame_samples])
    expected = reference(codes[:, :total].mT).flatten()
    torch.testing.assert_close(torch.cat(pieces)[speech.code2wav.trimmed_samples :], expected, atol=2e-5, rtol=0)


def test_the_engine_streams_past_300_frames_without_a_seam(omni):
    saved = models.saved("tiny")
    limits = {"thinker_max_new_tokens": 3, "talker_max_new_tokens": 311, "talker_min_new_tokens": 311}
    [ours] = models.greedy_outcomes(omni, processor_inputs(saved.config, [turn("user", "Go on.")]), **limits)
    with torch.no_grad():
        expected = saved.reference.code2wav(torch.from_numpy(ours.summary.codes).view(1, 310, -1).mT.long())
    torch.testing.assert_close(torch.from_numpy(ours.samples), expected.flatten(), atol=2e-5, rtol=0)


def text_given_to_the_talker(runner, shape):
    return int(runner.buffers.column(PlanField.TEXT, 1)) if shape.kind == StepKind.TALK else None


@pytest.mark.parametrize("spoken", [0, 1, 2, 5])
@pytest.mark.parametrize("ends", [True, False], ids=["by its end id", "by the limit"])
def test_every_token_is_spoken_then_one_end_row_then_pads(omni, spoken, ends):
    ids = omni.config.tokens
    if ends:  # the end id then wins as soon as it is allowed
        real = omni._engine.model.thinker.logits
        omni._engine.model.thinker.logits = lambda x: real(x).index_fill(1, torch.tensor(ids.im_end), 1e4)
    else:
        spoken += 1
    with watched_steps(text_given_to_the_talker) as seen:
        reply = omni.chat(
            "Hi", min_tokens=spoken, max_tokens=spoken + 5 * ends, min_audio_seconds=0.8, max_audio_seconds=0.8
        )
    said = [token for token in seen if token is not None]
    assert reply.token_ids[spoken:] == [ids.im_end] * ends
    if spoken:
        assert said == [*reply.token_ids[:spoken], ids.tts_eos] + [ids.tts_pad] * (9 - spoken)
        assert len(reply.audio) == 10 * 1920 - 555
    else:
        assert (said, len(reply.audio), reply.finish_reason) == ([], 0, "stop")


def test_a_talker_that_never_ends_is_cut_off_by_the_texts_length(omni):
    omni._engine.model.speech.talker.head[omni.config.speech.codec_eos].zero_()  # never among the likeliest
    reply = omni.chat("Hi", min_tokens=5, max_tokens=5, talker_temperature=0)
    assert reply.finish_reason == "speech_cap"
    assert len(reply.audio) == (40 + 25 * 5) * 1920 - 555


def test_the_first_packet_is_one_frame_and_no_thinker_step_comes_before_it(omni):
    with watched_steps() as shapes:
        packets = [
            len(event.samples)
            for event in omni.stream("Hi", min_tokens=9, max_tokens=9, max_audio_seconds=1)
            if hasattr(event, "samples")
        ]
    assert [shape.kind for shape in shapes[:3]] == [StepKind.THINK, StepKind.TALK, StepKind.VOCODE]
    assert shapes[0].thinker_rows
    assert shapes[0].talker_rows
    assert packets[0] == 1920 - 555
