"""Count a prompt's frames, sizes and tokens, without loading the weights."""

from __future__ import annotations

import argparse

from runtime.cli import arguments as shared
from runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_prompt(parser)
    shared.add_model(parser, weights=False)


def run(arguments: argparse.Namespace) -> None:
    if arguments.text is None and not arguments.media:
        raise InputError("give a text, or a medium with --audio, --image or --video")
    from runtime.engine.memory import Capacity
    from runtime.inputs.prepare import InputOptions, Preparer
    from runtime.inputs.report import describe
    from runtime.loading.source import ModelSource

    source = ModelSource.find(arguments.model, arguments.revision, tokenizer=arguments.tokenizer)
    capacity = Capacity(**shared.given(arguments, ["max_context"]))
    messages = [*shared.opening_messages(arguments), shared.user_message(arguments.media, shared.text_of(arguments))]
    options = InputOptions(**shared.given(arguments, shared.PROMPT_OPTIONS))
    preparer = Preparer(source.config, source.tokenizer(), capacity.max_context)
    print(describe(preparer.count(messages, options, tools=arguments.tools)))
