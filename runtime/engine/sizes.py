"""The sizes that steps are cut and padded to."""

from __future__ import annotations

from collections.abc import Iterable

# A pass this long takes about 25 ms on an H100 by arithmetic, most of it reading the experts, which any pass must.
SHARED_CHUNK = 1024
LONE_CHUNK = 4096
# Longer passes outlast their own launches, so they need no graph and may call a library's attention.
GRAPH_ROWS = 2048
SHORT_CONTEXT = 8192
PROMPT_SIZES = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)

PACKET_FRAMES = 8
VOCODE_FRAMES = 128

AUDIO_SLICE_BLOCKS = 4
AUDIO_CHUNK_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24)
VISION_SLICE_PATCHES = 8192
VISION_PIECE_OPERATIONS = 8e12


def up_to(sizes: Iterable[int], largest: int) -> list[int]:
    return [size for size in sizes if size < largest] + [largest]


def batch_sizes(largest: int) -> list[int]:
    return up_to((1 << power for power in range(largest.bit_length())), largest)


def lone_chunk(context: int) -> int:
    """A short context is how a model fits a small GPU, which has no room for the activations of an eager pass."""
    longest = LONE_CHUNK if context > SHORT_CONTEXT else min(LONE_CHUNK, GRAPH_ROWS)
    return covering(PROMPT_SIZES, min(longest, context))


def covering(sizes: Iterable[int], needed: int) -> int:
    return min(size for size in sizes if size >= needed)
