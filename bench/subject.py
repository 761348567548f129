"""The model under measurement: naming it on the command line, loading it, and making the small checkpoint."""

from __future__ import annotations

import argparse
import ast
import contextlib
import gc
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch

from bench import report
from bench.report import Json
from runtime import Omni
from runtime.engine import device as streams
from runtime.loading import source as loading
from runtime.loading.presets import preset_json

SMALL = "small"


@dataclass(frozen=True)
class Subject:
    model: str
    options: Json = field(default_factory=dict)  # for `Omni.from_pretrained`

    @property
    def device(self) -> torch.device:
        return loading.choose_device(self.options.get("device"))

    @property
    def dtype(self) -> torch.dtype:
        return loading.choose_dtype(self.options.get("dtype"), self.device)

    @property
    def source(self) -> loading.ModelSource:
        return loading.ModelSource.find(self.model, self.options.get("revision"))

    def flags(self) -> list[str]:
        """The options, for the `omni` command."""
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.options.items()]

    def about(self) -> Json:
        return report.provenance(self.device) | {"dtype": str(self.dtype).removeprefix("torch.")}

    def with_defaults(self, **options: object) -> Subject:
        return replace(self, options=options | self.options)

    @contextlib.contextmanager
    def load(self) -> Iterator[Omni]:
        """Afterwards the device is free for another copy, in this process or in another."""
        with Omni.from_pretrained(self.model, **self.options) as omni:
            yield omni
        gc.collect()
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def load_eager(self) -> Iterator[Omni]:
        """The same kernels with no graphs and no padding, so that Python sees every operation on every real row."""
        open_stream = streams.open_stream

        def eager(device: torch.device, *, fixed_shapes: bool) -> streams.Stream:
            return open_stream(device, fixed_shapes=False)

        with (
            mock.patch.object(streams, "open_stream", eager),
            mock.patch.dict(os.environ, OMNI_PERSISTENT_MTP="0", OMNI_CHECK="0"),
            self.load() as omni,
        ):
            yield omni


def parser_for(description: str | None, default_model: str = "random:30b") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    report.add_out_flag(parser)
    parser.add_argument(
        "--model", default=default_model, help=f"a hub id, a folder, random:tiny, random:30b or {SMALL}"
    )
    parser.add_argument(
        "--option",
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument for Omni.from_pretrained, such as device=cpu or dtype=bfloat16; may be repeated",
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return name, value


@contextlib.contextmanager
def chosen(arguments: argparse.Namespace) -> Iterator[Subject]:
    if arguments.model != SMALL:
        yield Subject(arguments.model, dict(arguments.option))
        return
    from bench import baseline

    with tempfile.TemporaryDirectory() as folder:
        baseline.save_random(small_json(), Path(folder))
        yield Subject(folder, dict(arguments.option))


def small_json() -> Json:
    """An eighth of the published widths, a sixth of the depth and a quarter of the experts, with all 16 codebooks."""

    def stack(layers: int, width: int, heads: int, kv_heads: int, **rest: int) -> Json:
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "head_dim": 32}
        return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | rest

    config = preset_json("random:tiny")
    thinker, talker = config["thinker_config"], config["talker_config"]
    thinker["text_config"] |= stack(8, 256, 16, 2, num_experts=32, num_experts_per_tok=8, moe_intermediate_size=96)
    thinker["text_config"] |= {"vocab_size": 4096}
    thinker["audio_config"] |= {"encoder_layers": 5, "d_model": 160, "encoder_attention_heads": 5}
    thinker["audio_config"] |= {"encoder_ffn_dim": 640, "downsample_hidden_size": 64, "output_dim": 256}
    thinker["vision_config"] |= {"depth": 4, "hidden_size": 144, "intermediate_size": 544, "out_hidden_size": 256}
    talker |= {"accept_hidden_layer": 4, "num_code_groups": 16, "thinker_hidden_size": 256}
    talker["text_config"] |= stack(3, 128, 8, 1, num_experts=32, num_experts_per_tok=6, moe_intermediate_size=48)
    talker["text_config"] |= {"intermediate_size": 256, "shared_expert_intermediate_size": 96}
    talker["code_predictor_config"] |= stack(1, 128, 8, 4, intermediate_size=384, num_code_groups=16)
    config["code2wav_config"] |= stack(1, 128, 4, 4, intermediate_size=384, decoder_dim=192, num_quantizers=16)
    return config
