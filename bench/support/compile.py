"""Runs GPU code on fake CUDA tensors, which hold no memory, and compiles the launches it makes for a named GPU.

    with fake_gpu(90) as gpu:
        weights = torch.empty(..., device="cuda")
        trace = gpu.trace(lambda: step(weights))
    assert all(binary.fits for binary in trace.binaries())

Needs torch's CUDA build and Triton's compiler, but no driver. Launches go through Triton's own argument binding, so
they are specialised on alignment and on integers equal to 1 as they would be on the GPU.
"""

import itertools
import re
import subprocess
import tempfile
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import bias
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.runtime.jit import JITFunction

from bench.support.replay import COPIES, UNINITIALISED, is_view, reads_values, tensors_in
from runtime.kernels import hardware

aten = torch.ops.aten

CARDS = {
    info.capability: info
    for info in (
        hardware.DeviceInfo("A100", 80, 108, 166_912),
        hardware.DeviceInfo("L40S", 89, 142, 101_376),
        hardware.DeviceInfo("H100", 90, 132, 232_448),
        hardware.DeviceInfo("B200", 100, 148, 232_448),
        hardware.DeviceInfo("RTX PRO 6000", 120, 188, 101_376),
    )
}
GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
TENSOR_MEMORY_COLUMNS = 512
ALLOCATION_UNIT = 512  # bytes; torch's CUDA allocator rounds sizes and aligns addresses to this

_INSTRUCTION = re.compile(r"^(?:(\.L_x_\d+):|\s*/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(.*?)\s*;)", re.MULTILINE)
_run = JITFunction.run


class LaunchError(RuntimeError):
    """A launch that a real GPU would refuse."""


@dataclass(frozen=True)
class Pointer:
    """All that Triton reads of a tensor. Keeping the tensor itself would spoil the count of memory."""

    dtype: torch.dtype
    offset: int  # bytes from the start of its allocation
    allocation: int  # a serial number
    nbytes: int

    def data_ptr(self):
        return ALLOCATION_UNIT + self.offset


@dataclass
class Launch:
    """One recorded Triton launch, which can be compiled for its GPU."""

    kernel: JITFunction
    grid: tuple[int, ...]
    arguments: dict  # by name, launch options included
    info: hardware.DeviceInfo

    @property
    def name(self):
        return self.kernel.__name__

    def compile(self):
        target = GPUTarget("cuda", self.info.capability, 32)
        # The device only keys Triton's cache of compiled kernels.
        driver = SimpleNamespace(
            get_current_device=lambda: target, get_current_stream=lambda device: 0, get_current_target=lambda: target
        )
        with mock.patch.object(triton.runtime.driver, "_active", driver):
            return Binary(self, _run(self.kernel, grid=self.grid, warmup=True, **self.arguments))


@dataclass
class Binary:
    """A compiled launch: its resources and its machine code."""

    launch: Launch
    compiled: triton.compiler.CompiledKernel = field(repr=False)

    @property
    def shared_memory(self):
        return self.compiled.metadata.shared

    @property
    def fits(self):
        """A kernel that is too large compiles without complaint, and fails when it is loaded."""
        columns = self.compiled.metadata.tmem_size or 0
        return self.shared_memory <= self.launch.info.shared_memory and columns <= TENSOR_MEMORY_COLUMNS

    @property
    def registers(self):
        return int(re.search(r"REG:(\d+)", self._resources)[1])

    @property
    def spilled_bytes(self):
        """The assembler's own count: the stack's size would also count the scratch space of `sin` and `cos`."""
        if "STACK:0 " in self._resources:
            return 0
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self._assembler_log)))

    @property
    def blocks_per_multiprocessor(self):
        warps = self.compiled.metadata.num_warps
        by_registers = 65_536 // (triton.cdiv(self.registers, 8) * 8 * 32 * warps)
        by_memory = (self.launch.info.shared_memory + 1024) // (self.shared_memory + 1024)
        return min(by_registers, by_memory, 64 // warps, 32)

    @property
    def warnings(self):
        """Triton hides them. C7510 to C7520 say that ptxas had to serialise `wgmma`."""
        return [line for line in self._assembler_log.splitlines() if re.search(r"warning|\(C\d+\)", line)]

    @cached_property
    def sass(self):
        return self._run_tool([triton.knobs.nvidia.nvdisasm.path, "-c"], "k.cubin", self.compiled.asm["cubin"])

    @cached_property
    def instructions(self):
        """Without their predicates. A label is an entry of its own."""
        return ["".join(found) for found in _INSTRUCTION.findall(self.sass) if found[1] != "NOP"]

    @cached_property
    def opcodes(self):
        """In program order, with their modifiers: `LDG.E.128`."""
        return [line.split()[0] for line in self.instructions if not line.startswith(".")]

    @cached_property
    def matrix_loops(self):
        """The instructions of each loop that multiplies matrices."""
        loops = []
        for end, line in enumerate(self.instructions):
            if (target := re.match(r"BRA.*(\.L_x_\d+)", line)) and (start := self.instructions.index(target[1])) < end:
                loops.append([line for line in self.instructions[start : end + 1] if not line.startswith(".")])
        return [loop for loop in loops if any(re.match(r"\w*MMA", line) for line in loop)]

    @property
    def waits_for_all_copies(self):
        """Whether a matrix loop drains its asynchronous copies, so that none overlaps its arithmetic."""
        return any(line.startswith("DEPBAR.LE SB0, 0x0") for loop in self.matrix_loops for line in loop)

    @property
    def first_weight_load(self):
        """Instructions from the dependent-launch wait to the first request for weights: negative if that is earlier.

        Weights, or keys and values, are what is prefetched, copied asynchronously or read past the L1 cache.
        """
        loads = [
            at
            for at, opcode in enumerate(self.opcodes)
            if re.match(r"UBLKPF|LDG\.E\.EF|LDG\.E\.128\.STRONG|LDGSTS", opcode)
        ]
        waits = [at for at, opcode in enumerate(self.opcodes) if opcode == "ACQBULK"]
        if not loads:
            return None
        return loads[0] - min(waits, key=lambda wait: abs(wait - loads[0]), default=0)

    def count(self, pattern, before_wait=False):
        """Instructions whose opcode starts with a match; `before_wait` stops at the dependent-launch wait."""
        opcodes = self.opcodes[: self.opcodes.index("ACQBULK")] if before_wait else self.opcodes
        return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)

    def wide_loads(self, before_wait=False):
        """128-bit loads from global memory, to registers or to shared memory."""
        return self.count(r"LDG\S*\.128", before_wait)

    @cached_property
    def _resources(self):
        return self._run_tool([triton.knobs.nvidia.cuobjdump.path, "-res-usage"], "k.cubin", self.compiled.asm["cubin"])

    @cached_property
    def _assembler_log(self):
        capability = self.launch.info.capability
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={sm_arch_from_capability(capability)}"]
        return self._run_tool(command, "k.ptx", self.compiled.asm["ptx"].encode())

    @staticmethod
    def _run_tool(command, file, content):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, file).write_bytes(content)
            done = subprocess.run([*command, file], cwd=folder, capture_output=True, text=True, check=True)
        return done.stdout + done.stderr


@dataclass
class TorchOp:
    """One that runs on the device, counted as one launch."""

    name: str
    written: set[int]  # allocations
    shapes: list[tuple[int, ...]]  # of its arguments


@dataclass
class Trace:
    """What a step asked of the GPU, in order, with its syncs and its peak memory."""

    order: list[Launch | TorchOp] = field(default_factory=list)
    syncs: list[str] = field(default_factory=list)
    peak_bytes: int = 0  # of all live tensors, those made before the trace included

    @property
    def kernels(self):
        return [launch for launch in self.order if isinstance(launch, Launch)]

    @property
    def launches(self):
        return len(self.order)

    def binaries(self):
        """One for each distinct piece of machine code."""
        binaries = (launch.compile() for launch in self.kernels)
        return list({binary.compiled.hash: binary for binary in binaries}.values())


@contextmanager
def fake_gpu(capability):
    """Inside, on this thread, `cuda` is the GPU of that capability, and nothing is computed.

    Reading a value gives 0 and counts as a sync. An operation whose shape depends on values raises. There are as many
    GPUs as are named, and a kernel goes to the current one, as Triton's do.
    """
    gpu = FakeGpu(CARDS[capability])

    def device_info(device):
        return gpu.info

    def run(kernel, /, *args, **kwargs):
        gpu.launch(kernel, *args, **kwargs)

    def fused_attention(query, key, value, *args, **kwargs):
        """With no driver to ask, torch would choose its unfused attention, and hold every score in memory."""
        return query.new_zeros((*query.shape[:-1], value.shape[-1]))

    def generator(device=None, make=torch.Generator):
        return make()

    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.object(hardware, "device_info", device_info),
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", fused_attention),
        mock.patch.object(bias, "causal_lower_right", return_value=None),  # a tensor that cannot be faked
        mock.patch.object(torch, "Generator", generator),
        mock.patch.multiple(torch.cuda, _exchange_device=gpu.select, _maybe_exchange_device=gpu.select),
        gpu,
    ):
        yield gpu


class FakeGpu(TorchDispatchMode):
    """Records launches and counts memory in place of a GPU."""

    def __init__(self, info):
        super().__init__()
        self.info = info
        self.allocated_bytes = 0
        self.current_device = 0
        self._sizes = {}  # of the live allocations
        self._serials = {}
        self._next_serial = itertools.count()
        self._trace = Trace()

    def select(self, index):
        previous = self.current_device
        if index >= 0:
            self.current_device = index
        return previous

    def trace(self, function):
        self._trace = trace = Trace(peak_bytes=self.allocated_bytes)
        function()
        self._trace = Trace()
        return trace

    def launch(self, kernel, /, *args, grid, warmup, **kwargs):
        def pointer(tensor):
            offset = tensor.storage_offset() * tensor.element_size()
            return Pointer(tensor.dtype, offset, self._account(tensor), tensor.nbytes)

        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        for name, value in arguments.items():
            if not all(tensor.is_cuda for tensor in tensors_in(value)):
                raise LaunchError(f"{kernel.__name__} was handed a CPU tensor as `{name}`")
            if any(tensor.device.index != self.current_device for tensor in tensors_in(value)):
                raise LaunchError(f"{kernel.__name__} runs on cuda:{self.current_device}, and `{name}` is elsewhere")
        grid = tuple(grid(arguments) if callable(grid) else grid)
        if any(size > limit for size, limit in zip(grid, GRID_LIMITS, strict=False)):
            raise LaunchError(f"{kernel.__name__} has a grid of {grid}, beyond CUDA's {GRID_LIMITS}")
        self._trace.order.append(Launch(kernel, grid, tree_map_only(torch.Tensor, pointer, arguments), self.info))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        with self:  # under inference_mode, composite operations arrive whole
            if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if reads_values(op, args, kwargs) and args[0].is_cuda:
            self._trace.syncs.append(str(op))
            if op is aten._local_scalar_dense.default:
                return 0
        result = op(*args, **kwargs)
        written = {self._account(tensor) for tensor in tensors_in(result) if tensor.is_cuda}
        on_device = [tensor.is_cuda for tensor in tensors_in((args, kwargs, result))]
        if any(on_device) and not is_view(op) and op.overloadpacket not in UNINITIALISED | {aten._unsafe_view}:
            shapes = [tuple(tensor.shape) for tensor in tensors_in(args)]
            self._trace.order.append(TorchOp(str(op), written, shapes))
            transfer = op.overloadpacket in COPIES and not all(on_device)
            if transfer and not kwargs.get("non_blocking", any(args[2:])):
                self._trace.syncs.append(str(op))
        return result

    def _account(self, tensor):
        """Returns the serial number of its allocation."""
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._serials[id(storage)] = next(self._next_serial)
            self._sizes[id(storage)] = size = triton.cdiv(storage.nbytes(), ALLOCATION_UNIT) * ALLOCATION_UNIT
            self.allocated_bytes += size
            self._trace.peak_bytes = max(self._trace.peak_bytes, self.allocated_bytes)
            weakref.finalize(storage, self._release, id(storage))
        return self._serials[id(storage)]

    def _release(self, key):
        self.allocated_bytes -= self._sizes.pop(key)
