"""Compiles, checks and tunes the kernels on the GPU at hand, once. `sequence.py` is the place to start."""
