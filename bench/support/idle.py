"""`omni`, with the model of `bench.host`, whose graphs take no time. `--tokenizer FOLDER` encodes its texts."""

import sys
from pathlib import Path

import torch

from bench.host import idle_model
from runtime.cli import arguments, main
from runtime.inputs.tokenizer import Tokenizer


def load_idle(given, **_):
    omni = idle_model()
    omni._engine.stream.library.mock_reset(None, 0)
    audio = omni.config.audio
    omni._engine.model.mel = lambda samples, *_: torch.zeros(len(samples) // audio.hop, audio.mel_bins)
    if given.tokenizer:
        omni.tokenizer._encode_text = Tokenizer.from_folder(Path(given.tokenizer), omni.config)._encode_text
    return omni


if __name__ == "__main__":
    arguments.load_model = load_idle
    sys.exit(main())
