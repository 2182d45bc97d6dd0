"""Squared distances and dot products of a block of points with one reference (a centre or a support vector).

They are LLVM vector code, whose sums stay in registers across all features.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from pipeline.backends.cpu.vectors import spread

BLOCK = 256  # points
_VECTOR_BITS = 2048  # eight AVX2 registers of sums hide the latency of a fused multiply-add


def _multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@intrinsic
def fma(context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c in the type of `a`, fused where the CPU can."""
    return a(a, a, a), lambda context, builder, signature, arguments: _multiply_add(builder, *arguments)


def _measure(distance: bool) -> Any:
    @intrinsic
    def measure(context: Any, block: Any, references: Any, row: Any, sums: Any) -> Any:
        """Write each point's squared distance from `references[row]`, or its dot product with it, to `sums`.

        `block` is (feature, BLOCK) and `references` is (reference, feature), of one type. `sums` may be wider.
        """

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
            points, table, out = (
                context.make_array(signature.args[a])(context, builder, arguments[a]) for a in (0, 1, 3)
            )
            features, index = builder.extract_value(points.shape, 0), arguments[2].type
            lanes = _VECTOR_BITS // sums.dtype.bitwidth
            narrow, wide = (ir.VectorType(array.data.type.pointee, lanes) for array in (points, out))
            reference = builder.gep(table.data, [builder.mul(arguments[2], features)])
            total = cgutils.alloca_once(builder, wide)

            def vector_at(array: Any, at: ir.Value, vector: ir.VectorType) -> ir.Value:
                return builder.bitcast(builder.gep(array.data, [at]), vector.as_pointer())

            with cgutils.for_range(builder, index(BLOCK // lanes)) as stretch:
                first = builder.mul(stretch.index, index(lanes))
                builder.store(wide(None), total)
                with cgutils.for_range(builder, features) as feature:
                    at = builder.add(first, builder.mul(feature.index, index(BLOCK)))
                    a = builder.load(vector_at(points, at, narrow), align=1)
                    b = spread(builder, builder.load(builder.gep(reference, [feature.index])), lanes)
                    if isinstance(block.dtype, types.Integer):
                        a = builder.sext(builder.sub(a, b), wide)
                        added = builder.add(builder.load(total), builder.mul(a, a))
                    else:
                        a, b = (builder.fsub(a, b),) * 2 if distance else (a, b)
                        added = _multiply_add(builder, a, b, builder.load(total))
                    builder.store(added, total)
                builder.store(builder.load(total), vector_at(out, first, wide), align=1)

        return types.void(block, references, types.intp, sums), generate

    return measure


squared_distances = _measure(distance=True)
dot_products = _measure(distance=False)  # of floats
