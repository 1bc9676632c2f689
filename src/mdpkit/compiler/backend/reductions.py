"""`sum`, `min`, `max`, `any` and `all` of numbers, and `round` to some digits."""

import functools
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from mdpkit.compiler.backend import traits
from mdpkit.compiler.backend.kinds import Sequence, common, tuple_of
from mdpkit.compiler.backend.operations import TOO_WIDE, Operation, Writer, defines
from mdpkit.compiler.backend.sequences import WORD, known, widened

_MOST_DIGITS = 15  # whose power of ten is exact, with room to spare


def _is_number(kind: Any) -> bool:
    return traits.bare(kind) in (types.boolean, types.int64, types.float64) and not isinstance(kind, types.Optional)


@defines(sum)
def _(kind: Any) -> Operation | None:
    if not (isinstance(kind, Sequence) and _is_number(kind.dtype)):
        return None
    items, is_float = known(kind), kind.dtype == types.float64
    result = types.float64 if is_float else types.int64

    def generate(w: Writer, value: Any) -> Any:
        total = w.variable(w.context.get_constant(result, 0))
        with w.counting(items.length(w, value)) as i:
            terms = w.builder.load(total), w.cast(items.at(w, value, i), kind.dtype, result)
            if is_float:
                new = w.builder.fadd(*terms)
                w.require_exact(new)  # the floats may be ints in Python
            else:
                new, overflows = cgutils.unpack_tuple(w.builder, w.builder.sadd_with_overflow(*terms), 2)
                w.require(w.builder.not_(overflows), TOO_WIDE)
            w.builder.store(new, total)
        return w.builder.load(total)

    return Operation(result, generate, frozenset({traits.MIXED}), computes=True)


def _extreme(relation: str, first: Any, *others: Any) -> Operation | None:
    kind = tuple_of([first, *others]) if others else first
    members = [kind.dtype] if isinstance(kind, Sequence) else list(kind) if isinstance(kind, types.BaseTuple) else []
    if not (members and all(map(_is_number, members))):
        return None
    result = common(members)

    def better(w: Writer, best: Any, other: Any) -> Any:
        compare = w.builder.fcmp_ordered if result == types.float64 else w.builder.icmp_signed
        compare = w.builder.icmp_unsigned if result == types.boolean else compare
        return w.builder.select(compare(relation, other, best), other, best)

    def of_tuple(w: Writer, *values: Any) -> Any:
        numbers = zip(values if others else w.members(values[0], kind), members, strict=True)
        return functools.reduce(functools.partial(better, w), (w.cast(x, own, result) for x, own in numbers))

    def of_sequence(w: Writer, value: Any) -> Any:
        items = known(kind)
        w.require(w.compare(count := items.length(w, value), ">", 0), "there is no least or greatest of nothing")
        best = w.variable(items.at(w, value, WORD(0)))
        with w.counting(count) as i:
            w.builder.store(better(w, w.builder.load(best), items.at(w, value, i)), best)
        return w.builder.load(best)

    return Operation(result, of_sequence if isinstance(kind, Sequence) else of_tuple, widened(members, result))


def _truth(of_all: bool, kind: Any) -> Operation | None:
    if not (isinstance(kind, Sequence) and _is_number(kind.dtype)):
        return None
    items = known(kind)

    def generate(w: Writer, value: Any) -> Any:
        combine, so_far = w.builder.and_ if of_all else w.builder.or_, w.variable(cgutils.bool_t(of_all))
        with w.counting(items.length(w, value)) as i:
            truth = w.context.is_true(w.builder, traits.bare(kind.dtype), items.at(w, value, i))
            w.builder.store(combine(w.builder.load(so_far), truth), so_far)
        return w.builder.load(so_far)

    return Operation(types.boolean, generate, sources=slice(0))


@defines(round)
def _(number: Any, digits: Any) -> Operation | None:
    """Python rounds the exact value. That differs from rounding the product only where this lands on a half."""
    if not (number == types.float64 and digits == types.int64):
        return None

    def generate(exactly: bool, w: Writer, x: Any, n: Any) -> Any:
        builder, real = w.builder, x.type

        def call(name: str, *operands: Any) -> Any:
            signature = ir.FunctionType(real, [real] * len(operands))
            return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", [real], signature), operands)

        w.require(
            builder.icmp_unsigned("<=", n, WORD(_MOST_DIGITS)), "round() is given too many digits, or fewer than 0"
        )
        scale = real(1.0)
        for power in range(1, _MOST_DIGITS + 1):
            scale = builder.select(w.compare(n, "==", power), real(float(10**power)), scale)
        product = builder.fmul(x, scale)
        w.require(
            builder.fcmp_ordered("<", call("fabs", product), real(2.0**51)), "round() is given too large a number"
        )
        whole = call("rint", product)
        if exactly:
            rest, error = builder.fsub(product, whole), call("fma", x, scale, builder.fneg(product))
            for half, side in ((0.5, ">"), (-0.5, "<")):
                beyond = builder.and_(
                    builder.fcmp_ordered("==", rest, real(half)), builder.fcmp_ordered(side, error, real(0.0))
                )
                whole = builder.select(beyond, builder.fadd(whole, real(2 * half)), whole)
        return builder.fdiv(whole, scale)

    return Operation(
        number, functools.partial(generate, True), sources=slice(1), as_numpy=functools.partial(generate, False)
    )


defines(min)(functools.partial(_extreme, "<"))
defines(max)(functools.partial(_extreme, ">"))
defines(any)(functools.partial(_truth, False))
defines(all)(functools.partial(_truth, True))
