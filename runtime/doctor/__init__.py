"""Checks and tunes the kernels on the GPU at hand."""
