"""Fills uninitialised memory with NaN, and refuses to hand one to a library.

A library is free to mix rows that the mathematics keeps apart, as cuFFT does with two real rows.
"""

from torch.utils._python_dispatch import TorchDispatchMode

from bench.support.replay import UNINITIALISED, aten, poison, tensors_in

LIBRARY_CALLS = {
    aten._fft_r2c,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten.addmm,
    aten.baddbmm,
    aten.bmm,
    aten.convolution,
    aten.mm,
}


class PoisonedMemory(TorchDispatchMode):
    """It holds on the thread that enters it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:  # under inference_mode, composite operations arrive whole
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        inputs = tensors_in(args) if op.overloadpacket in LIBRARY_CALLS else []
        if not all(x.is_meta or x.isfinite().all() for x in inputs):
            raise FloatingPointError(f"{op} was handed values that are not finite")
        result = op(*args, **kwargs)
        return poison(result) if op.overloadpacket in UNINITIALISED else result
