"""Explicit vectors for numba, which by itself would use neither the bf16 nor the widest instructions.

A `Vector` is 32 floats. An array of uint16 holds bf16 values, and an array of uint32 holds pairs of them.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from packtune.kernels.cpu import LANES

TILE_ROWS = 8  # `matmul` takes rows in multiples of this
LOG2_E = math.log2(math.e)


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """numba's cache sees a change only in the function's own file, and not in this one."""
    compiled: Any = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # There is no folder that it may write to.
        compiled.enable_caching()
    return cast(Function, compiled)


def intrinsic(definition: Any) -> Any:
    return extending.intrinsic(definition)


class VectorType(types.Type):
    pass


class BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


Vector = VectorType("Vector")
FLOATS, BFLOATS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(BFloat(), LANES)
WORDS, HALVES, BYTES = (ir.VectorType(ir.IntType(bits), LANES) for bits in (32, 16, 8))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def _lanes(builder: Any, left: Any, right: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _broadcast(builder: Any, value: Any, count: int = LANES) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, ir.IntType(32)(0))
    return _lanes(builder, single, single, [0] * count)


def _address(context: Any, builder: Any, kind: Any, array: Any, *rest: Any) -> Any:
    row, column, of = rest
    array = context.make_array(kind)(context, builder, array)
    indices = [row, column][2 - kind.ndim :]
    return builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, indices), of.as_pointer())


def _to_bf16(builder: Any, value: Any) -> Any:
    low, high = (_lanes(builder, value, value, range(start, start + 16)) for start in (0, 16))
    return builder.bitcast(_call(builder, "x86.avx512bf16.cvtne2ps2bf16.512", BFLOATS, high, low), HALVES)


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """array[row, column : column + 32], from float32, int32 or bf16. A 1-D array ignores `row`."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        stored = {types.float32: FLOATS, types.int32: WORDS, types.uint16: HALVES}[array.dtype]
        value = builder.load(_address(context, builder, array, *values, stored), align=1)
        if stored is HALVES:
            return builder.bitcast(builder.shl(builder.zext(value, WORDS), WORDS(16)), FLOATS)
        return builder.sitofp(value, FLOATS) if stored is WORDS else value

    return Vector(array, types.intp, types.intp), build


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, vector: Any) -> Any:
    """The reverse of `load`, which rounds to bf16 or int8. An array of pairs takes a tuple of two vectors."""

    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        *place, value = values
        if array.dtype == types.uint32:
            low, high = (_to_bf16(builder, each) for each in cgutils.unpack_tuple(builder, value))
            value = _lanes(builder, low, high, [n // 2 + n % 2 * LANES for n in range(2 * LANES)])
        elif array.dtype == types.uint16:
            value = _to_bf16(builder, value)
        elif array.dtype == types.int8:  # The sum has no bits for a fraction, and ends in the integer.
            value = builder.trunc(builder.bitcast(builder.fadd(value, FLOATS(1.5 * 2**23)), WORDS), BYTES)
        builder.store(value, _address(context, builder, array, *place, value.type), align=1)

    return types.void(array, types.intp, types.intp, vector), build


def _elementwise(operation: Callable[..., Any], result: Any = Vector) -> Any:
    """A numba function from code that builds it. Numbers among its arguments stand for vectors."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)

        def vector(x: Any, kind: Any) -> Any:
            return x if kind == Vector else _broadcast(builder, context.cast(builder, x, kind, types.float32))

        return operation(builder, *(vector(*pair) for pair in pairs))

    def typed(_: Any, *operands: Any) -> Any:
        return result(types.StarArgTuple.from_types(operands)), build

    return intrinsic(typed)


def _exp2(builder: Any, x: Any) -> Any:
    """2^x to within 4e-6, for x up to 127. It is 0 below -100, which keeps clear of denormal numbers."""
    shift = FLOATS(1.5 * 2**23 + 127)  # The sum ends in the exponent bits of 2^round(x).
    shifted = builder.fadd(x, shift)
    fraction, series = builder.fsub(x, builder.fsub(shifted, shift)), FLOATS(0.00966637)
    for coefficient in (0.05592198, 0.24022349, 0.69312105, 1.0):
        series = _call(builder, "fma.v32f32", FLOATS, series, fraction, FLOATS(coefficient))
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS)
    return _if_less(builder, x, FLOATS(-100.0), FLOATS(0.0), builder.fmul(series, power))


def _if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _max_magnitude(builder: Any, a: Any, b: Any) -> Any:
    """max(a, |b|). Compared as integers, a NaN is the largest, and so is not lost."""
    magnitude = builder.and_(builder.bitcast(b, WORDS), WORDS(2**31 - 1))
    return builder.bitcast(_call(builder, "umax.v32i32", WORDS, builder.bitcast(a, WORDS), magnitude), FLOATS)


def _largest_magnitude(builder: Any, x: Any) -> Any:
    largest = _call(builder, "vector.reduce.umax.v32i32", WORDS.element, builder.bitcast(x, WORDS))
    return builder.bitcast(largest, FLOATS.element)


def _hadamard(builder: Any, x: Any) -> Any:
    """Times Sylvester's matrix of ones and minus ones."""
    for bit in (1, 2, 4, 8, 16):
        signs = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
        partners = _lanes(builder, x, x, [lane ^ bit for lane in range(LANES)])
        x = _call(builder, "fma.v32f32", FLOATS, x, signs, partners)
    return x


def _total(builder: Any, x: Any) -> Any:
    for bit in (16, 8, 4, 2, 1):
        x = builder.fadd(x, _lanes(builder, x, x, [lane ^ bit for lane in range(LANES)]))
    return builder.extract_element(x, WORDS.element(0))


broadcast = _elementwise(lambda builder, x: x)
exp2, hadamard = _elementwise(_exp2), _elementwise(_hadamard)
if_less, max_magnitude = _elementwise(_if_less), _elementwise(_max_magnitude)
total = _elementwise(_total, types.float32)
largest_magnitude = _elementwise(_largest_magnitude, types.float32)  # of a result of `max_magnitude`


def _define_operator(name: str) -> None:
    apply = _elementwise(lambda builder, a, b: getattr(builder, f"f{name}")(a, b))
    overload(getattr(operator, name))(lambda a, b: (lambda a, b: apply(a, b)) if a == Vector else None)


for _name in ("add", "sub", "mul"):
    _define_operator(_name)


@intrinsic
def _multiply_tile(_: Any, c: Any, a: Any, b: Any, row: Any, column: Any, add: Any) -> Any:
    """`matmul` for the tile of c at `row` and `column`, whose sums stay in registers."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        at_c, at_a, at_b = (
            partial(_address, context, builder, signature.args[n], values[n]) for n in range(3)
        )
        top, left, adding = values[3:]
        half, paired = ir.VectorType(ir.FloatType(), LANES // 2), b.dtype == types.uint32
        element, vector = (WORDS.element, BFLOATS) if paired else (half.element, half)
        columns = [left, builder.add(left, left.type(LANES // 2))]
        depth = builder.extract_value(context.make_array(b)(context, builder, values[2]).shape, 0)
        height = TILE_ROWS if "+avx512f" in context.codegen().magic_tuple()[2] else 2  # to fit the registers
        for first in range(0, TILE_ROWS, height):
            rows = [builder.add(top, top.type(first + n)) for n in range(height)]
            places = [at_c(i, j, half) for i in rows for j in columns]
            starts = (builder.select(adding, builder.load(place, align=1), half(0.0)) for place in places)
            sums = [cgutils.alloca_once_value(builder, start) for start in starts]
            with cgutils.for_range(builder, depth) as loop:
                right = [builder.load(at_b(loop.index, j, vector), align=1) for j in columns]
                for n, total in enumerate(sums):
                    x = _broadcast(builder, builder.load(at_a(rows[n // 2], loop.index, element)), LANES // 2)
                    before, factors = builder.load(total), (right[n % 2], builder.bitcast(x, vector))
                    if paired:
                        after = _call(builder, "x86.avx512bf16.dpbf16ps.512", half, before, *factors)
                    else:
                        after = _call(builder, "fmuladd.v16f32", half, *factors, before)
                    builder.store(after, total)
            for place, total in zip(places, sums, strict=True):
                builder.store(builder.load(total), place, align=1)

    return types.void(c, a, b, types.intp, types.intp, types.boolean), build


@jit
def matmul(c: Any, a: Any, b: Any, add: bool) -> None:
    """Set, or `add` to, the fp32 c: a b. They are fp32, or bf16 pairs along the dimension that is summed."""
    for row in range(0, len(a), TILE_ROWS):
        for column in range(0, b.shape[1], LANES):
            _multiply_tile(c, a, b, row, column, add)
