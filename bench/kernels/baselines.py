"""What each kernel replaces, as PyTorch code would be at its best, with nothing that reads back from the device."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.first_start.calls import Call
from runtime.kernels import library_attention, packed, router
from runtime.kernels import norm as norms
from runtime.kernels.attention import PAGE_SIZE
from runtime.kernels.ops import Ops
from runtime.kernels.packed import Packed

Launch = Callable[[], object]
Baseline = Callable[[Call], Launch]  # may rearrange the inputs first, untimed


def _reference(call: Call) -> Launch:
    return partial(call, Ops())


def _grouped_mm(call: Call) -> Launch:
    x, norm, logits, gate_up, down, routing = call.arguments
    groups = torch.arange(len(down), device=x.device)

    def launch() -> Tensor:
        experts, weights = router.reference(logits, routing)
        by_expert, order = experts.flatten().sort()
        ends = torch.searchsorted(by_expert, groups, right=True, out_int32=True)
        rows = norms.reference(x, norm)[order // routing.picks]
        gate, up = torch._grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, 1)
        out = torch._grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
        by_token = torch.empty_like(out).index_copy_(0, order, out).view(len(x), routing.picks, -1)
        return torch.baddbmm(x[:, None], weights.to(x.dtype)[:, None], by_token)[:, 0]

    return launch


def _vllm(call: Call) -> Launch:
    from vllm.model_executor.layers.fused_moe import fused_experts, fused_topk

    x, norm, logits, gate_up, down, routing = call.arguments

    def launch() -> Tensor:
        normed = norms.reference(x, norm)
        if routing.shared:
            experts, weights = router.reference(logits, routing)
        else:
            weights, experts = fused_topk(normed, logits, routing.top_k, routing.normalize)[:2]
        return torch.add(x, fused_experts(normed, gate_up, down, weights.contiguous(), experts.int()))

    return launch


def _cudnn_conv1d(call: Call) -> Launch:
    """Channels first, with each stream's tail joined on and kept, as in a streaming port of the published model."""
    x, conv, history, packets, *residual = call.arguments
    streams, (columns, taps, channels), out = len(packets.slots), conv.weight.shape, len(conv.bias)
    x, *residual = (rows.view(streams, -1, rows.shape[1]).mT.contiguous() for rows in (x, *residual))
    tail = history and history.tails[packets.slots, packets.parity].mT.contiguous()
    if conv.step > 0:
        weight = conv.weight.view(-1, out, taps, channels).permute(3, 1, 2, 0).flatten(2).contiguous()
        convolve = partial(
            F.conv_transpose1d, weight=weight, bias=conv.bias, stride=columns // out, padding=columns // out
        )
    else:
        convolve = partial(F.conv1d, weight=conv.weight.mT.contiguous(), bias=conv.bias, dilation=-conv.step)
    snake = None if conv.snake is None else conv.snake.exp()[..., None]

    def launch() -> Tensor:
        whole = x if tail is None else torch.cat((tail, x), 2)
        if tail is not None:
            tail.copy_(whole[..., -conv.reach :])
        y: Tensor = convolve(whole) + residual[0] if residual else convolve(whole)
        return y.clamp(-1, 1) if snake is None else torch.addcdiv(y, (y * snake[0]).sin().square(), snake[1])

    return launch


def _cudnn_conv3d(call: Call) -> Launch:
    """From uint8 frames, as ours is. The position table is interpolated beforehand, in this side's favour."""
    frames, (_, height, width), weights = call.arguments
    kernel = weights.weight.permute(0, 4, 1, 2, 3)
    places = kernel.new_zeros((len(kernel), 1, height, width))

    def launch() -> Tensor:
        video = (frames.to(kernel.dtype) / 255 - weights.mean) / weights.std
        out: Tensor = F.conv3d(video.permute(3, 0, 1, 2)[None], kernel, weights.bias, kernel.shape[2:]) + places
        return out

    return launch


def _sdpa_blocks(call: Call) -> Launch:
    qkv, heads, window, length = call.arguments
    return partial(Ops.window_attention, qkv if length is None else qkv[: int(length)], heads, window)


def _sdpa_prefill(call: Call) -> Launch:
    qkv, rotation, heads, cache, batch = call.arguments
    [(slot, cached, _, rows)] = batch.chunks.tolist()
    index = torch.arange(cached + rows, device=qkv.device)
    kv_slots = batch.table[slot, index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE

    def launch() -> Tensor:
        Ops.rope(qkv, rotation, heads, cache, batch.kv_slots)
        k, v = cache[:, None, kv_slots]
        return library_attention.reference(qkv.view(1, rows, -1, heads.size)[:, :, : heads.queries], k, v, causal=True)

    return launch


def _sdpa_decode(call: Call) -> Launch:
    _ = call.arguments[-1].reference_plan  # its one read from the device
    return _reference(call)


def _on_plain_weights(baseline: Baseline, call: Call) -> Launch:
    """A packed product is compared with the plain one that it replaces."""
    dtype = call.arguments[0].dtype
    arguments = (packed.reference(value, dtype) if isinstance(value, Packed) else value for value in call.arguments)
    launch = baseline(replace(call, arguments=tuple(arguments)))
    if call.then is None:
        return launch
    following = _on_plain_weights(_reference, call.then)
    return lambda: (launch(), following())


def baselines(operation: str) -> dict[str, Baseline]:
    vllm = {"vllm": _vllm} if importlib.util.find_spec("vllm") else {}
    known: dict[str, dict[str, Baseline]] = {
        "experts": {"grouped_mm": _grouped_mm, **vllm},
        "causal_conv": {"cudnn": _cudnn_conv1d},
        "patch_embed": {"cudnn": _cudnn_conv3d},
        "window_attention": {"sdpa": _sdpa_blocks},
        "prefill_attention": {"sdpa": _sdpa_prefill},
        "decode_attention": {"sdpa": _sdpa_decode},
        "linear": {"cublas": _reference},
        **{name: {"torch": _reference} for name in ("norm", "rope", "embedding")},
    }
    return {name: partial(_on_plain_weights, baseline) for name, baseline in known.get(operation, {}).items()}
