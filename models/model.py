"""The whole model's weights, allocated and not yet filled."""

from __future__ import annotations

from torch import Tensor

from runtime.kernels.ops import Ops
from runtime.models.audio_encoder import AudioEncoder
from runtime.models.code2wav import Code2Wav
from runtime.models.config import Config, SpeechConfig
from runtime.models.mel import LogMel
from runtime.models.mtp import Mtp
from runtime.models.talker import Talker
from runtime.models.thinker import Thinker
from runtime.models.vision_encoder import VisionEncoder
from runtime.models.weights import Weights


class Speech:
    """The networks that speak: the Talker gives a frame's first code, MTP the rest, and Code2Wav the samples."""

    def __init__(self, weights: Weights, config: SpeechConfig, thinker_width: int, ops: Ops) -> None:
        self.config = config
        self.talker = Talker(weights, config, thinker_width, ops)
        self.mtp = Mtp(weights, config, self.talker.books, ops)
        self.code2wav = Code2Wav(weights, config.code2wav, config.codebooks, ops)


class Model:
    """Every network, with no request state. Making one allocates its weights and names them in `weights`."""

    def __init__(
        self, config: Config, weights: Weights, ops: Ops, *, speech_only: bool = False, embedding: Tensor | None = None
    ) -> None:
        """With `speech_only` there are no encoders, and of the Thinker only the embedding, which the Talker reads.

        `embedding` is room for that, if it is not to be allocated with the other weights.
        """
        self.config, self.ops, self.device, self.dtype = config, ops, weights.device, weights.dtype
        self.speech_only = speech_only
        width = config.thinker.hidden_size
        if not speech_only:
            self.mel = LogMel(config.audio, weights.device)
            self.audio = AudioEncoder(weights, config.audio, width, ops)
        if config.sees and not speech_only:
            self.vision = VisionEncoder(weights, config.vision, width, ops)
        self.thinker = Thinker(weights, config, ops, embedding, embedding_only=speech_only)
        self.speech = Speech(weights, config.speech, width, ops) if config.speech else None
