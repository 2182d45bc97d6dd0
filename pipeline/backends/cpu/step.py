"""One mean-shift step, as LLVM vector code. A window is read in strips that are 16 pixels wide."""

import itertools
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.algorithms.meanshift import CONVERGED, RANGE_STEPS, SUBPIXELS, MeanShift
from pipeline.backends.cpu.vectors import INT, LONG, Lanes, repeat, spread, words_of
from pipeline.base.geometry import Vec, ceil_div
from pipeline.base.limits import MAX_RADIUS

LANES = 16
MAX_ROWS = 32  # 16 lanes of 32 differences under 64 sum to less than 2**15
Z, Y, X, MARK, FEATURES = range(5)  # a centre's columns, all int32; its position is in 1/16 pixel
_COUNT_BITS = 6  # a lane's tally holds its count of pixels, and above these bits the sum of their rows
_GROUP = LANES // 2  # the columns in one vector
_AT, _HALF_AT, _ROWS = range(3, 6)  # a strip's columns, after its offset from the window's corner


def centre_width(channels: int) -> int:
    """The number of columns in a centre's row, padded to full vectors."""
    return _GROUP * ceil_div(FEATURES + channels, _GROUP)


def window_of(meanshift: MeanShift, shape: Vec, dtype: np.dtype) -> tuple[Vec, np.ndarray, np.ndarray, np.ndarray]:
    """What `sum_window` needs in an image of one shape and type: the radii, the strips, the half lengths along x, and
    what a pixel in each row of a strip adds to its lane's tally.

    The half lengths are indexed by the signed offsets along z and y, plus their radii.
    """
    radii, spans = meanshift.radii, meanshift.spans
    offsets = (np.minimum(abs(np.arange(SUBPIXELS * spans[a] + 1) - radii[a]), radii[a]) for a in (Z, Y))
    half = meanshift.half_lengths(X)[np.ix_(*offsets)]
    starts = itertools.product(range(spans[Z]), range(0, spans[Y], MAX_ROWS), range(0, spans[X], LANES))
    strips = [
        (
            *(SUBPIXELS * offset for offset in (z, y, x)),
            (z * shape[Y] + y) * shape[X] + x,
            SUBPIXELS * (z * half.shape[1] + y),
            min(MAX_ROWS, spans[Y] - y),
        )
        for z, y, x in starts
    ]
    tallies = 1 + (np.arange(MAX_ROWS) << _COUNT_BITS)
    return radii, np.array(strips, np.int64), words_of(half, dtype), words_of(tallies, dtype)


@intrinsic
def sum_window(
    context: Any, image: Any, origin: Any, window: Any, centres: Any, old: Any, new: Any, channels: Any
) -> Any:
    """Put in `centres[new]` the sums of the window of `centres[old]`, each pixel minus that centre. MARK is the count.

    image      (channel, z, y, x) of int16 or int32, which holds every strip in full
    origin     the flat index of the pixel from which the centres' positions count
    centres    rows that are `centre_width` long, and 0 past their features
    channels   a tuple as long as the channels, which makes their number a constant
    """

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        radii, *tables = cgutils.unpack_tuple(builder, arguments[2])
        kinds = zip((image, *window[1:]), (arguments[0], *tables), strict=True)
        pixels, strips, half, tallies = (context.make_array(kind)(context, builder, value) for kind, value in kinds)
        old, new = _rows(context, builder, centres, arguments[3:])
        lanes = Lanes(builder, image.dtype.bitwidth, LANES)
        features = [lanes.splat(_item(builder, old[0], FEATURES + c)) for c in range(len(channels))]
        radii = cgutils.unpack_tuple(builder, radii)
        totals = _sum_strips(lanes, pixels, arguments[1], radii, strips, half, tallies, old[0], features)
        for total, address in zip(totals, new, strict=True):
            Lanes(builder, 32, _GROUP).store(total, address)

    return types.void(image, types.int64, window, centres, types.int64, types.int64, channels), generate


def _rows(context: Any, builder: ir.IRBuilder, centres: Any, arguments: Any) -> list[list[ir.Value]]:
    """From the arguments (centres, a, b, channels): the address of each group of columns, in rows a and b."""
    array, *rows, channels = arguments
    data, width = context.make_array(centres)(context, builder, array).data, centre_width(len(channels.type))
    firsts = (builder.gep(data, [builder.mul(row, LONG(width))]) for row in rows)
    return [[builder.gep(first, [LONG(column)]) for column in range(0, width, _GROUP)] for first in firsts]


def _item(builder: ir.IRBuilder, row: ir.Value, column: int) -> ir.Value:
    return builder.load(builder.gep(row, [LONG(column)]))


def _sum_strips(
    lanes: Lanes,
    pixels: Any,
    origin: ir.Value,
    radii: list[ir.Value],
    strips: Any,
    half: Any,
    tallies: Any,
    centre: ir.Value,
    features: list[ir.Value],
) -> list[ir.Value]:
    """The sums over all strips of a centre's window, as one vector for each group of columns."""
    builder = lanes.builder
    columns, (_, depth, height, width) = Lanes(builder, 32, _GROUP), cgutils.unpack_tuple(builder, pixels.shape)
    volume = builder.mul(depth, builder.mul(height, width))

    # The window's corner is the first pixel past the centre minus the radii. It is past it by `excess`, 1 to 16.
    edges = [builder.sub(builder.sext(_item(builder, centre, axis), LONG), radii[axis]) for axis in (Z, Y, X)]
    z, y, x = (builder.add(builder.ashr(edge, LONG(4)), LONG(1)) for edge in edges)
    excess = [builder.sub(LONG(SUBPIXELS), builder.and_(edge, LONG(SUBPIXELS - 1))) for edge in edges]
    corner = builder.add(builder.add(origin, x), builder.mul(builder.add(builder.mul(z, height), y), width))
    half_at = builder.add(builder.mul(excess[Z], builder.extract_value(half.shape, 1)), excess[Y])

    totals = [cgutils.alloca_once_value(builder, columns.all(0)) for _ in range(0, centre_width(len(features)), _GROUP)]
    with repeat(builder, builder.extract_value(strips.shape, 0)) as number:
        strip = builder.gep(strips.data, [builder.mul(number, LONG(_ROWS + 1))])
        offsets = [builder.add(builder.sub(excess[a], radii[a]), _item(builder, strip, a)) for a in (Z, Y, X)]
        first = builder.gep(pixels.data, [builder.add(corner, _item(builder, strip, _AT))])
        planes = [builder.gep(first, [builder.mul(volume, LONG(c))]) for c in range(len(features))]
        reaches = builder.gep(half.data, [builder.add(half_at, _item(builder, strip, _HALF_AT))])
        sums = _sum_strip(
            lanes, planes, width, _item(builder, strip, _ROWS), offsets[X], reaches, tallies.data, features
        )
        groups = [lanes.totals(sums[start : start + _GROUP]) for start in range(0, len(sums), _GROUP)]
        counts = columns.shuffle(groups[0], groups[0], [MARK] * _GROUP)
        groups[0] = builder.shl(groups[0], columns.of([4, 4, 4]))
        groups[0] = builder.add(groups[0], builder.mul(counts, columns.pack(offsets)))
        for total, group in zip(totals, groups, strict=True):
            builder.store(builder.add(builder.load(total), group), total)
    return [builder.load(total) for total in totals]


def _sum_strip(
    lanes: Lanes,
    planes: list[ir.Value],
    width: ir.Value,
    rows: ir.Value,
    dx: ir.Value,
    reaches: ir.Value,
    tallies: ir.Value,
    features: list[ir.Value],
) -> list[ir.Value]:
    """For each column of a centre, the sums by lane of a strip's pixels in the window. Positions are in the strip.

    `planes` are the addresses of its first pixel, by channel, and `dx` is that pixel's offset from the centre.
    """
    builder = lanes.builder
    across = lanes.abs(builder.add(lanes.splat(dx), lanes.of(range(0, SUBPIXELS * LANES, SUBPIXELS))))
    tally, *sums = (cgutils.alloca_once_value(builder, lanes.all(0)) for _ in range(1 + len(features)))
    with repeat(builder, rows) as y:
        reach = lanes.repeated(builder.gep(reaches, [builder.mul(y, LONG(SUBPIXELS))]))
        row = [lanes.load(builder.gep(plane, [builder.mul(y, width)])) for plane in planes]
        differences = [builder.sub(pixel, feature) for feature, pixel in zip(features, row, strict=True)]
        inside = _in_range(lanes, differences, builder.icmp_signed("<=", across, reach))
        terms = lanes.repeated(builder.gep(tallies, [y])), *differences
        for total, term in zip((tally, *sums), terms, strict=True):
            builder.store(builder.add(builder.load(total), builder.select(inside, term, lanes.all(0))), total)

    counts = builder.and_(builder.load(tally), lanes.all(2**_COUNT_BITS - 1))
    down = builder.lshr(builder.load(tally), lanes.all(_COUNT_BITS))
    return [lanes.all(0), down, builder.mul(counts, lanes.of(range(LANES))), counts, *map(builder.load, sums)]


def _in_range(lanes: Lanes, differences: list[ir.Value], among: ir.Value) -> ir.Value:
    """Which of some lanes are within the range radius. The squares overflow only where one channel alone is past it."""
    builder, sizes = lanes.builder, [lanes.abs(difference) for difference in differences]
    near = builder.and_(among, builder.icmp_unsigned("<", reduce(builder.or_, sizes), lanes.all(RANGE_STEPS)))
    if len(sizes) == 1:
        return near
    distance = lanes.all(0)
    for c, size in enumerate(sizes):
        if c and c % 6 == 0:
            distance = lanes.at_most(distance, RANGE_STEPS**2)
        distance = builder.add(distance, builder.mul(size, size))
    return builder.and_(near, builder.icmp_signed("<", distance, lanes.all(RANGE_STEPS**2)))


@intrinsic
def move(context: Any, centres: Any, old: Any, new: Any, channels: Any) -> Any:
    """Turn the sums in `centres[new]` into the next centre. Its MARK is 0 if it has converged, or else an odd hash."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> None:
        columns, (old, new) = Lanes(builder, 32, _GROUP), _rows(context, builder, centres, arguments)
        shifts = _means(columns, [columns.load(address) for address in new])
        moved = [builder.add(columns.load(address), shift) for address, shift in zip(old, shifts, strict=True)]
        shifts[0], moved[0] = (builder.insert_element(groups[0], INT(0), INT(MARK)) for groups in (shifts, moved))
        factors = (pow(0x9E3779B1, power, 2**32) for power in itertools.count(1))
        change = columns.total(builder.mul(shift, shift) for shift in shifts)
        mark = columns.total(builder.mul(group, columns.of(itertools.islice(factors, _GROUP))) for group in moved)
        mark = builder.select(builder.icmp_signed(">", change, INT(CONVERGED)), builder.or_(mark, INT(1)), INT(0))
        for group, address in zip(moved, new, strict=True):
            columns.store(group, address)
        builder.store(mark, builder.gep(new[0], [LONG(MARK)]))

    return types.void(centres, types.int64, types.int64, channels), generate


def _means(columns: Lanes, totals: list[ir.Value]) -> list[ir.Value]:
    """The totals over their count, rounded half up. They are 0 for an empty window.

    An extra quarter keeps each product clear of the integers, and a bias makes it positive, so truncation is exact.
    """
    builder, real, bias = columns.builder, ir.DoubleType(), 2 * SUBPIXELS * MAX_RADIUS
    count = builder.extract_element(totals[0], INT(MARK))
    count = builder.sitofp(builder.select(builder.icmp_signed(">", count, INT(0)), count, INT(1)), real)
    lift = spread(builder, builder.fadd(builder.fmul(count, real(bias + 0.5)), real(0.25)), _GROUP)
    inverse = spread(builder, builder.fdiv(real(1), count), _GROUP)
    means = (builder.fmul(builder.fadd(builder.sitofp(total, lift.type), lift), inverse) for total in totals)
    return [builder.sub(builder.fptosi(mean, columns.vector), columns.all(bias)) for mean in means]


@intrinsic
def same(context: Any, centres: Any, a: Any, b: Any, channels: Any) -> Any:
    """Whether two centres are equal except for their marks."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        columns, rows = Lanes(builder, 32, _GROUP), _rows(context, builder, centres, arguments)
        unequal = [builder.xor(columns.load(a), columns.load(b)) for a, b in zip(*rows, strict=True)]
        unequal[0] = builder.insert_element(unequal[0], INT(0), INT(MARK))
        bits = builder.bitcast(reduce(builder.or_, unequal), ir.IntType(32 * _GROUP))
        return builder.icmp_unsigned("==", bits, bits.type(0))

    return types.boolean(centres, types.int64, types.int64, channels), generate
