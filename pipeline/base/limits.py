"""The bounds under which every integer sum and key is exact. The manual lists them for users."""

import math
from collections.abc import Sequence

from pipeline.base.errors import UserError

MAX_PIXELS = 2**40
LIMB_BITS = 23  # of the groups of bits in which values are summed, so that the sum of all pixels fits 64 bits
MAX_AXIS = 2**23  # with MAX_PIXELS, a sum of coordinates fits int64
MAX_CHANNELS = 512
MAX_FEATURE = 2**26  # in steps; with MAX_CHANNELS, a squared distance fits int64
MAX_RADIUS = 64  # pixels; the integer ellipsoid of three such radii fits int64
MAX_MIN_SIZE = 1_000_000
MAX_WINDOW = 2**29  # pixels in a chunk and its halo; an edge's number fits int32
MIN_CHUNK = 16
MAX_CHUNKS = 2**21  # the command keeps a few hundred bytes for each


def check_chunk_count(shape: Sequence[int], chunk: Sequence[int]) -> None:
    """Refuse a chunk that cuts an image of this shape into too many."""
    if (count := math.prod(-(-length // side) for length, side in zip(shape, chunk, strict=True))) > MAX_CHUNKS:
        raise UserError(f"the image makes {count:,} chunks, past the limit of {MAX_CHUNKS:,}: raise compute.chunk")


MASKED = -(2**31)  # the first feature of a masked pixel; it is past every limit on features
