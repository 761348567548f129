"""The pipeline's stages: encoders, Thinker, Talker with MTP, and Code2Wav."""
