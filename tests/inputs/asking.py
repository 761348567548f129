"""Short ways to put media to a Preparer of the tiny model."""

from runtime.inputs.prepare import InputOptions, Preparer
from runtime.inputs.tokenizer import Tokenizer
from runtime.loading.presets import preset_config

CONFIG = preset_config("random:tiny")
TOKENIZER = Tokenizer.generated(CONFIG)


def part(kind, source, **options):
    return {"type": kind, kind: source, **options}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def ask(*parts, context=65_536, **options):
    """The prompt and usage of one user turn, which counting must agree with."""
    prompt, usage = Preparer(CONFIG, TOKENIZER, context).prepare(user(*parts), InputOptions(**options))
    assert count(*parts, context=context, **options) == usage
    assert usage.prompt_tokens == len(prompt.token_ids)
    return prompt, usage


def count(*parts, context=65_536, **options):
    return Preparer(CONFIG, TOKENIZER, context).count(user(*parts), InputOptions(**options))


def decoded(kind, source, **options):
    """The samples or frames of one item, as an array."""
    return ask(part(kind, source, **options))[0].spans[0].medium.data.numpy()
