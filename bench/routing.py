"""How many experts a layer touches. Weights that send every row to the same few would flatter every figure.

python -m bench.routing    # random:30b's own widths and router, with a few layers: small enough for a CPU
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

from bench import report, workload
from bench.report import Json
from bench.subject import Subject, positive
from runtime import Omni
from runtime.loading import presets
from runtime.models.decoder import ExpertMlp


class Router(NamedTuple):
    stack: str  # "thinker" or "talker"
    layer: int
    last: bool
    top_k: int


@contextlib.contextmanager
def watching_routers(omni: Omni, watch: Callable[[Router, Tensor], object]) -> Iterator[None]:
    """`watch` gets each layer's logits [rows, experts] before the choice, and may change them. Needs `load_eager`."""
    model = omni._engine.model
    stacks = {"thinker": model.thinker.decoder} | ({"talker": model.speech.talker.decoder} if model.speech else {})
    routers = {
        id(layer.mlp.routing): Router(stack, index, layer is decoder.layers[-1], layer.mlp.routing.top_k)
        for stack, decoder in stacks.items()
        for index, layer in enumerate(decoder.layers)
        if isinstance(layer.mlp, ExpertMlp)
    }
    experts = model.ops.experts

    def watched(x: Tensor, norm: Any, logits: Tensor, gate_up: Any, down: Any, routing: Any, *rest: Any) -> Tensor:
        watch(routers[id(routing)], logits[:, : routing.experts])
        return experts(x, norm, logits, gate_up, down, routing, *rest)

    with mock.patch.object(model.ops, "experts", watched):
        yield


def experts_touched(omni: Omni, work: Callable[[], object]) -> Json:
    """For each stack, the mean over layers and passes of several rows, beside what uniform choices would give."""
    counts: dict[str, list[tuple[float, ...]]] = defaultdict(list)

    def count(router: Router, logits: Tensor) -> None:
        rows, experts = logits.shape
        if rows > 1 and not router.last:  # the last layer of a prefill need not see every row
            uniform = experts * (1 - (1 - router.top_k / experts) ** rows)
            counts[router.stack].append((len(logits.topk(router.top_k).indices.unique()), uniform, experts))

    with watching_routers(omni, count):
        work()
    return {
        stack: dict(zip(("touched", "if_uniform", "of"), map(statistics.fmean, zip(*seen, strict=True)), strict=True))
        for stack, seen in counts.items()
    }


def shallow_json(layers: int) -> Json:
    """The experts are made narrow too: their output is scaled by their width, so the routers see the same."""
    config = presets.preset_json("random:30b")
    thinker, talker = config["thinker_config"], config["talker_config"]
    for stack in (thinker, talker):
        stack["text_config"] |= {"num_hidden_layers": layers, "moe_intermediate_size": 16}
    talker |= {"accept_hidden_layer": layers // 2}
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=positive, default=6, help="of Thinker and Talker; the encoders are whole")
    config = shallow_json(parser.parse_args().layers)
    subject = Subject("random:30b", {"device": "cpu", "max_context": 1024, "max_streams": 1})
    with mock.patch.object(presets, "preset_json", return_value=config), subject.load_eager() as omni:
        parts = {
            "text, 75 tokens": workload.text(omni.tokenizer, 67, 0),
            "audio, 5 s": workload.sound(5, 0),
            "picture, 64 tokens": workload.picture(256, 256, 0),
        }
        options = workload.Lengths(1, 1).options()
        rows = []
        for name, part in parts.items():
            touched = experts_touched(omni, lambda: omni.chat(workload.asking(part), **options))  # noqa: B023
            rows.append({"Prompt": name, "Experts touched (if uniform)": report.describe_experts(touched)})
    print(report.table(rows))


if __name__ == "__main__":
    main()
