"""Show what fits this GPU, and check media, kernels and graphs. Only --report loads the weights."""

from __future__ import annotations

import argparse
from functools import partial

from runtime.cli import arguments as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tune", action="store_true", help="measure launch settings on this GPU and keep the best")
    parser.add_argument("--only", default="", metavar="TEXT", help="just the kernel cases whose names hold this")
    parser.add_argument("--memory", type=int, metavar="MIB", help="only show what fits another GPU, of this size")
    parser.add_argument(
        "--report", type=shared.writable, metavar="FILE", help="only make a first start and time it, for a maintainer"
    )
    shared.add_model(parser)


def run(arguments: argparse.Namespace) -> int:
    from runtime.doctor import card, fit, media, report
    from runtime.engine.memory import Capacity
    from runtime.first_start.catalogue import catalogue
    from runtime.kernels.ops import TritonOps
    from runtime.loading.source import ModelSource, choose_device, choose_dtype, choose_ops

    device = choose_device(arguments.device)
    dtype = choose_dtype(arguments.dtype, device)
    ops = choose_ops(arguments.kernels or "auto", device)
    source = ModelSource.find(arguments.model, arguments.revision, **shared.given(arguments, shared.WEIGHT_OPTIONS))
    if arguments.enable_vision is False:
        source = source.without_vision()
    shorten = arguments.max_context is None
    capacity = Capacity(**shared.given(arguments, Capacity.__dataclass_fields__))
    if arguments.memory is not None:
        return int(not fit.show_for_card(source, capacity, arguments.memory, shorten=shorten))
    if arguments.report:
        if arguments.tune or arguments.only:
            raise ValueError("--report takes neither --tune nor --only")
        load = partial(shared.load_model, arguments)
        return int(not card.write_report(arguments.report, source, device, dtype, capacity, load))
    cases = {
        name: case for name, case in catalogue(source.config, batches=arguments.tune).items() if arguments.only in name
    }
    if not cases:
        raise ValueError(f"no kernel case has {arguments.only!r} in its name")
    if arguments.tune and not (device.type == "cuda" and isinstance(ops, TritonOps)):
        raise ValueError("--tune needs the Triton kernels on a CUDA device")

    print(f"{report.describe(device)}\n\nMemory for {source.name}")
    results = [fit.show_for_device(source, capacity, device, dtype, shorten=shorten)]
    if not arguments.only:
        print("\nMedia")
        results.append(media.check_media())
    if isinstance(ops, TritonOps):
        if arguments.tune:
            print("\nTuning")
            results.append(report.tune_kernels(cases, device, dtype))
        print("\nKernels against their references")
        results.append(report.check_kernels(cases, device, dtype))
        if not arguments.only:
            print("\nGraph replay against eager, at this model's widths")
            results.append(report.check_graphs(source.config, device, dtype))
    else:
        print("\nThe torch references are in use, so there are no kernels or graphs to check.")
    print("\nAll is well." if all(results) else "\nSomething above needs attention.")
    return int(not all(results))
