"""The filter's inner loop, as LLVM vector code: one strip of a window, 16 pixels wide.

The code names no instruction set, so LLVM lowers it to AVX2, SSE or NEON, and no compiler is needed at install.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.algorithms.meanshift import RANGE_STEPS, SUBPIXELS

LANES = 16
MAX_ROWS = 32  # 16 lanes of 32 differences under 64 sum to less than 2**15
COUNT, COLUMNS, ROWS, FEATURES = range(4)  # the places in a strip's result


@intrinsic
def sum_strip(
    context: Any, image: Any, at: Any, rows: Any, dx: Any, dy: Any, half: Any, half_at: Any, centre: Any, channels: Any
) -> Any:
    """Sum the pixels of a strip that lie in a centre's window.

    image      (channel, z, y, x) of int16 or int32; the strip's first pixel has the flat index `at`
    dx, dy     that pixel's offset from the centre, in 1/16 pixel
    half       `MeanShift.half_lengths` along x; the strip's plane starts at the flat index `half_at`
    centre     the address of the centre's int32 features
    channels   a tuple as long as the channels, which makes their number a constant

    Returns the count, the sums of column and row within the strip, and the sum of each feature less the centre's.
    """
    result = types.UniTuple(types.int64, FEATURES + len(channels))
    whole = types.int64
    signature = result(image, whole, whole, whole, whole, half, whole, types.uintp, channels)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        array, at, rows, dx, dy, table, half_at, centre, _ = arguments
        array = context.make_array(image)(context, builder, array)
        table = context.make_array(half)(context, builder, table)
        lanes = _Lanes(builder, image.dtype.bitwidth)
        _, depth, height, width = cgutils.unpack_tuple(builder, array.shape)
        volume = builder.mul(depth, builder.mul(height, width))
        centre = builder.inttoptr(centre, ir.IntType(32).as_pointer())
        planes = [
            builder.gep(array.data, [builder.add(at, builder.mul(volume, at.type(c)))]) for c in range(len(channels))
        ]
        centres = [lanes.splat(builder.load(builder.gep(centre, [at.type(c)]))) for c in range(len(channels))]
        across = lanes.abs(builder.add(lanes.splat(dx), lanes.vector([SUBPIXELS * i for i in range(LANES)])))
        count, running, *sums = (cgutils.alloca_once_value(builder, lanes.all(0)) for _ in range(2 + len(channels)))

        with cgutils.for_range(builder, rows) as loop:
            down = lanes.abs(builder.add(dy, builder.mul(loop.index, at.type(SUBPIXELS))))
            reach = lanes.splat(builder.load(builder.gep(table.data, [builder.add(half_at, down)])))
            row = [lanes.load(builder.gep(plane, [builder.mul(loop.index, width)])) for plane in planes]
            differences = [builder.sub(pixel, value) for pixel, value in zip(row, centres, strict=True)]
            inside = builder.and_(builder.icmp_signed("<=", across, reach), lanes.in_range(differences))
            mask = builder.sext(inside, lanes.vector)
            for total, difference in zip(sums, differences, strict=True):
                builder.store(builder.add(builder.load(total), builder.and_(difference, mask)), total)
            builder.store(builder.sub(builder.load(count), mask), count)
            builder.store(builder.add(builder.load(running), builder.load(count)), running)

        counts = builder.load(count)
        columns = builder.mul(counts, lanes.vector(list(range(LANES))))
        # `running` counted a pixel once for its own row and each one after it.
        row_sums = builder.sub(builder.mul(counts, lanes.splat(rows)), builder.load(running))
        totals = lanes.totals([counts, columns, row_sums, *map(builder.load, sums)])
        return context.make_tuple(builder, result, [builder.sext(total, at.type) for total in totals])

    return signature, generate


class _Lanes:
    """Operations on vectors of 16 integers."""

    def __init__(self, builder: ir.IRBuilder, bits: int) -> None:
        self.builder = builder
        self.element = ir.IntType(bits)
        self.vector = ir.VectorType(self.element, LANES)

    def all(self, value: int) -> ir.Value:
        return self.vector([value] * LANES)

    def shuffle(self, a: ir.Value, b: ir.Value, picks: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), LANES)(picks))

    def splat(self, value: ir.Value) -> ir.Value:
        resize = self.builder.trunc if value.type.width > self.element.width else self.builder.sext
        first = self.builder.insert_element(self.all(0), resize(value, self.element), ir.IntType(32)(0))
        return self.shuffle(first, first, [0] * LANES)

    def load(self, address: ir.Value) -> ir.Value:
        return self.builder.load(self.builder.bitcast(address, self.vector.as_pointer()), align=2)

    def abs(self, value: ir.Value) -> ir.Value:
        zero = value.type(None)
        return self.builder.select(self.builder.icmp_signed("<", value, zero), self.builder.sub(zero, value), value)

    def at_most(self, value: ir.Value, limit: int) -> ir.Value:
        return self.builder.select(self.builder.icmp_unsigned("<", value, self.all(limit)), value, self.all(limit))

    def in_range(self, differences: list[ir.Value]) -> ir.Value:
        """Which lanes are within the range radius. Clamping to it changes no answer, and keeps the sum in 15 bits."""
        distance = self.all(0)
        for c, difference in enumerate(differences):
            if c and c % 6 == 0:
                distance = self.at_most(distance, RANGE_STEPS**2)
            clamped = self.at_most(self.abs(difference), RANGE_STEPS)
            distance = self.builder.add(distance, self.builder.mul(clamped, clamped))
        return self.builder.icmp_signed("<", distance, self.all(RANGE_STEPS**2))

    def totals(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """Each vector's sum. Folding two vectors into one at each step takes a third of the shuffles."""
        places = [(v, 0) for v in range(len(vectors))]
        for width in (8, 4, 2, 1):
            low = [LANES + i - width if i & width else i for i in range(LANES)]
            high = [LANES + i if i & width else i + width for i in range(LANES)]
            pairs = zip(vectors[::2], [*vectors[1::2], self.all(0)], strict=False)
            vectors = [self.builder.add(self.shuffle(a, b, low), self.shuffle(a, b, high)) for a, b in pairs]
            places = [(v // 2, lane + width * (v % 2)) for v, lane in places]
        return [self.builder.extract_element(vectors[v], ir.IntType(32)(lane)) for v, lane in places]
