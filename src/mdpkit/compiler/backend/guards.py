"""The checks that make an allowed operation mean what it means in Python.

A guard looks at one use of the operation. It refuses to compile it, or it adds a test that raises at run time where
compiled code would part from Python. Either way the job goes back to plain Python, which has the last word.
"""

import functools
import math
import operator
import re
from collections.abc import Iterator
from typing import Any, NoReturn

from llvmlite.ir import Constant, DoubleType
from numba.core import types

from mdpkit.compiler.backend import kinds, traits
from mdpkit.compiler.backend.operations import INEXACT, TOO_WIDE, Writer, refuse
from mdpkit.compiler.backend.traits import BOOL, FLOAT, INT, MAYBE_BOOL, MIXED, NARROW, NUMPY, Step, Summary, Value
from mdpkit.compiler.capture import EXACT
from mdpkit.compiler.primitives import owns_memory

_CALL = re.compile(r"(^\$|__v)\d+call")  # Numba's name for the result of a call, also in an inlined function
_DOUBLE = DoubleType()


class Site:
    """One use of an operation, at the point where its machine code has just been written."""

    def __init__(self, lower: Any, step: Step, node: Any, summary: Summary, result: Any) -> None:
        self.lower, self.builder = lower, lower.builder
        self.step, self.operands = step, step.operands
        self.signature = lower.fndesc.calltypes.get(node)
        self.summary = summary
        self.result = result
        self.gives = traits.outer_trait(step.result)

    def refuse(self, cause: str) -> NoReturn:
        refuse(cause, self.lower.loc)

    def require(self, condition: Any, cause: str) -> None:
        Writer(self.lower.context, self.builder, self.lower.loc).require(condition, cause)

    def load(self, operand: Value, kind: Any = None) -> Any:
        """The operand's machine value, in its own type or cast to `kind`."""
        value, own = self.lower.loadvar(operand.variable.name), self.lower.typeof(operand.variable.name)
        own = own.this if isinstance(own, types.BoundFunction | kinds.Method) else own
        return self.lower.context.cast(self.builder, value, own, operand.kind if kind is None else kind)

    def items(self, value: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
        """A machine value and its type or, if it is a tuple, those of each item within it."""
        if isinstance(kind, types.Optional):
            value, kind = self.lower.context.cast(self.builder, value, kind, kind.type), kind.type
        if isinstance(kind, types.BaseTuple):
            for i, member in enumerate(kind):
                yield from self.items(self.builder.extract_value(value, i), member)
        else:
            yield value, kind

    def size(self, value: Any, kind: Any) -> Any:
        """The sum of the absolute values of all the numbers in a value, as a float."""
        sizes = []
        for item, member in self.items(value, kind):
            if isinstance(member, types.IterableType):
                sizes.append(self.lower.context.compile_internal(self.builder, _size, types.float64(member), [item]))
            else:
                number = self.lower.context.cast(self.builder, item, member, types.float64)
                sizes.append(self.builder.call(self.builder.module.declare_intrinsic("llvm.fabs", [_DOUBLE]), [number]))
        return functools.reduce(self.builder.fadd, sizes or [_DOUBLE(0)])

    def size_of(self, operand: Value) -> Any:
        return self.size(self.load(operand), operand.kind)

    def compare(self, value: Any, relation: str, limit: float) -> Any:
        """False for NaN."""
        compare = self.builder.fcmp_ordered if value.type == _DOUBLE else self.builder.icmp_signed
        return compare(relation, value, Constant(value.type, limit))


def _size(numbers: Any) -> float:
    total = 0.0
    for number in numbers:
        total += abs(number * 1.0)
    return total


# Integers of 64 bits, where Python's have no limit.


def no_overflow(instruction: str, site: Site) -> None:
    if site.gives == INT:
        operands = [site.load(operand, types.int64) for operand in site.operands]
        overflows = site.builder.extract_value(getattr(site.builder, f"{instruction}_with_overflow")(*operands), 1)
        site.require(site.builder.not_(overflows), TOO_WIDE)


def negatable(site: Site) -> None:
    """The least integer of a type has no negative in it."""
    first = site.operands[0]
    if first.outer == INT and first.kind.signed:
        site.require(site.compare(site.load(first, types.int64), "!=", first.kind.minval), TOO_WIDE)


def short_shift(site: Site) -> None:
    places = site.load(site.operands[1], types.int64)
    site.require(site.builder.icmp_unsigned("<", places, places.type(64)), "a shift is not by 0 to 63 places")


def no_bits_lost(site: Site) -> None:
    bits, places = (site.load(operand, types.int64) for operand in site.operands)
    restored = site.builder.ashr(site.builder.shl(bits, places), places)
    site.require(site.builder.icmp_signed("==", restored, bits), TOO_WIDE)


def small_power(site: Site) -> None:
    if site.gives == INT:
        operands = [site.load(operand, types.int64) for operand in site.operands]
        signature = types.boolean(types.int64, types.int64)
        fits = site.lower.context.compile_internal(site.builder, _power_fits, signature, operands)
        site.require(fits, "an int has a negative power, or one too large for a float to hold exactly")


def _power_fits(base: int, exponent: int) -> bool:
    return 0 <= exponent < EXACT and abs(float(base)) ** exponent < EXACT  # older versions of Numba go through a float


def short_range(site: Site) -> None:
    if len(site.operands) > 1:
        start, stop = (site.load(operand, types.int64) for operand in site.operands[:2])
        overflows = site.builder.extract_value(site.builder.ssub_with_overflow(stop, start), 1)
        site.require(site.builder.not_(overflows), TOO_WIDE)


def fits_an_int(site: Site) -> None:
    for operand in site.operands:
        if operand.outer == FLOAT:
            site.require(site.compare(site.size_of(operand), "<", 2.0**63), TOO_WIDE)


# Integers that compiled code holds as floats, where Python keeps them exact.


def exact_ints(site: Site) -> None:
    for operand in site.operands:
        if operand.outer == INT:
            site.require(site.compare(site.size_of(operand), "<", EXACT), INEXACT)


def exact_comparison(site: Site) -> None:
    if FLOAT in site.step.traits:
        exact_ints(site)


def exact_quotient(site: Site) -> None:
    if not site.step.surely_float:
        exact_ints(site)


def exact_arithmetic(site: Site) -> None:
    """Where Python may be working in ints, the floats that stand for them must not round."""
    if site.gives != FLOAT or site.step.surely_float:
        return
    exact_ints(site)
    fine = site.compare(site.size(site.result, site.step.result), "<", EXACT)
    for operand in site.operands:
        if operand.outer == FLOAT:  # no int that large ever became a float, so this one is a float in Python too
            fine = site.builder.or_(fine, site.builder.not_(site.compare(site.size_of(operand), "<", EXACT)))
    site.require(fine, INEXACT)


def exact_total(site: Site) -> None:
    """For Python's `sum`, which neither wraps nor rounds while it adds ints."""
    if site.step.traits & {INT, MIXED}:
        _require_exact(site, functools.reduce(site.builder.fadd, map(site.size_of, site.operands)))


def exact_arrays(site: Site) -> None:
    """An array of floats may be one of ints in Python, if it was made of numbers that may be ints."""
    if FLOAT in traits.shown(site.step.result) and not site.step.surely_float:
        for operand in site.operands:
            _require_exact(site, site.size_of(operand))
        _require_exact(site, site.size(site.result, site.step.result))


def _require_exact(site: Site, size: Any) -> None:
    infinite = site.builder.not_(site.compare(size, "<", math.inf))  # and so a float in Python too
    site.require(site.builder.or_(site.compare(size, "<", EXACT), infinite), INEXACT)


def exact_cast(site: Site) -> None:
    """For an operation whose result is one of its operands, or a list of them."""
    target = site.step.result
    for operand in site.operands:
        _check_cast(site, operand, target.dtype if site.step.key == "build_list" else target)


def _check_cast(site: Site, operand: Value, target: Any) -> None:
    casts = list(traits.casts(operand.kind, target))
    if any(before != after and before not in traits.KNOWN for before, after in casts):
        site.refuse(f"{operand.kind} meets another type; use float64 and int64")
    if {(traits.ARRAY, traits.FIXED_LIST), (traits.FIXED_LIST, traits.ARRAY)} & set(casts):
        site.refuse("one name holds a list and an array; make both arrays")
    if (INT, FLOAT) in casts and any(isinstance(part, kinds.Row) for part in traits.parts(target)):
        Writer(site.lower.context, site.builder, site.lower.loc).cast(site.load(operand), operand.kind, target)
    elif (INT, FLOAT) in casts:
        for cast, item in zip(casts, site.items(site.load(operand), operand.kind), strict=True):
            if cast == (INT, FLOAT):
                site.require(site.compare(site.size(*item), "<", EXACT), INEXACT)


# Floats, where Python raises and compiled code would go on.


def finite(site: Site) -> None:
    if site.gives == FLOAT:
        size = site.size(site.result, site.step.result)
        site.require(site.compare(size, "<", math.inf), "a power or a function of math gives no finite number")


def float_result(site: Site) -> None:
    if site.gives != FLOAT:
        site.refuse("pow() of ints is not checked; write it with **")


def no_nan(site: Site) -> None:
    """Python and Numba sort NaN to different places."""
    if FLOAT in site.operands[0].traits:
        site.require(site.compare(site.size_of(site.operands[0]), ">=", 0), "NaN is sorted")


# NumPy's scalars, which keep their own type in Python.


def narrow_range(site: Site) -> None:
    if site.step.surely_float:
        return
    for name in sorted(NARROW.keys() & site.step.traits):
        result = site.lower.context.cast(site.builder, site.result, site.step.result, types.float64)
        for number in (result, *(site.load(operand, types.float64) for operand in site.operands)):
            _require_within(site, number, name)


def alike_in_numpy(site: Site) -> None:
    """For one of mdpkit's own operations."""
    operation = site.step.operation
    if operation.computes and (narrow := sorted(NARROW.keys() & site.step.traits)):
        site.refuse(f"numbers of {narrow[0]} are added up; use int64, or convert them with int()")
    if operation.as_numpy and NUMPY in site.step.traits:
        other = operation.as_numpy(Writer(site.lower.context, site.builder), *map(site.load, site.operands))
        site.require(site.builder.fcmp_ordered("==", other, site.result), "NumPy rounds this otherwise; use float()")


def _require_within(site: Site, number: Any, dtype: str) -> None:
    inside = site.compare(number, ">=", NARROW[dtype].min), site.compare(number, "<=", NARROW[dtype].max)
    site.require(site.builder.and_(*inside), f"a number goes beyond {dtype}; use int64, or convert it with int()")


def _on_numpy_bools(site: Site) -> bool:
    """Where that depends on the function's arguments, its callers are told to pass no NumPy numbers."""
    if not all(operand.maybe_bool for operand in site.operands):
        return False
    if NUMPY not in site.step.traits:
        site.summary.python_only.update(trait for trait in site.step.traits if isinstance(trait, int))
    return NUMPY in site.step.traits


def bools_add_as_ints(site: Site) -> None:
    if _on_numpy_bools(site):
        size = site.size(site.result, site.step.result)
        site.require(site.compare(size, "<=", 1), "NumPy adds two booleans as `or`; convert one with int()")


def bools_multiply(site: Site) -> None:
    """The product is right, but that of NumPy's bools is a bool again, so the callers must be told."""
    _on_numpy_bools(site)


def no_numpy_bools(site: Site) -> None:
    if _on_numpy_bools(site):
        site.refuse("NumPy's booleans follow other rules than Python's; convert one with int()")


def not_only_bools(site: Site) -> None:
    if all(operand.maybe_bool for operand in site.operands):
        site.refuse("arithmetic on arrays of booleans follows other rules when compiled; convert one with astype(int)")


def array_power(site: Site) -> None:
    exponent = site.lower.typeof(site.operands[1].variable.name)
    if FLOAT not in site.step.traits and getattr(exponent, "literal_value", -1) < 0:
        site.refuse("an array of ints may get a negative power; use floats")


# Containers and calls.


def no_narrowing(site: Site) -> None:
    """Numba would cast 1.5 to 1 to make a call fit."""
    wanted = site.signature.args
    for operand, kind in zip(site.operands[-len(wanted) :], wanted, strict=False):
        if traits.narrows(operand.kind, kind):
            site.refuse(f"{operand.outer} would be cut down to {kind}")


def simple_index(site: Site) -> None:
    """Numba does not check masks and lists of positions against the shape, and takes a float for an int."""
    allowed = {INT, traits.SLICE, NUMPY, *NARROW}
    allowed |= {traits.TUPLE, traits.NONE} if site.operands[0].outer == traits.ARRAY else {BOOL, MAYBE_BOOL}
    for index in site.operands[1:2]:
        if others := sorted(trait for trait in index.traits - allowed if isinstance(trait, str)):
            site.refuse(f"an index is {others[0]}; use ints and slices")
    is_held_as_tuple = site.operands[0].outer == traits.FIXED_LIST and not kinds.was_list(site.operands[0].kind)
    if is_held_as_tuple and site.operands[-1].outer == traits.SLICE:
        site.refuse("a list of unlike items is sliced; make it a tuple")


def kept_in_list(site: Site) -> None:
    items, new = site.operands[0], site.operands[-1]
    if traits.narrows(new.kind, items.kind.dtype):
        site.refuse("a float goes into a list that began with ints; begin it with floats, as in [0.0]")
    if MAYBE_BOOL in traits.widened(new.kind, items.kind.dtype):
        site.refuse("a bool goes into a list of numbers; convert it with int()")
    _check_cast(site, new, items.kind.dtype)


def same_items(site: Site) -> None:
    kinds = {traits.bare(getattr(operand.kind, "dtype", types.none)) for operand in site.operands}
    if len(kinds) > 1:
        site.refuse("lists of different types are joined; write the numbers of both as floats, as in [0.0]")


def kept_in_array(site: Site) -> None:
    array, new = site.operands[0], site.operands[-1]
    dtype = array.kind.dtype
    # Numba turns np.array([... for ...]) into stores into an array whose dtype it infers.
    inferred = getattr(array.definition, "op", None) == "call" and "empty_inferred" in array.definition.func.name
    if MIXED in array.traits or (inferred and not new.surely_float and new.traits & (traits.HIDDEN - {NUMPY})):
        site.refuse("an array may have another dtype in Python; make its numbers floats")
    if not isinstance(dtype, types.Integer):
        return
    if new.outer in (BOOL, INT, FLOAT):
        fits_an_int(site)
        if str(dtype) in NARROW:
            _require_within(site, site.load(new, types.float64), str(dtype))
    elif FLOAT in new.traits or str(dtype) in NARROW:
        site.refuse(f"several numbers are converted to {dtype} at once")


def in_place(site: Site) -> None:
    array, other = site.operands
    if not array.kind.mutable:
        site.refuse("it changes an array from outside the function; work on a copy")
    if BOOL in array.traits:
        site.refuse("arithmetic changes an array of booleans in place")
    if other.outer == traits.ARRAY and other.kind.mutable:  # NumPy, unlike Numba, copies an operand that overlaps
        make = site.lower.context.make_helper
        owners = [make(site.builder, each.kind, site.load(each)).meminfo for each in site.operands]
        site.require(site.builder.icmp_unsigned("!=", *owners), "an array is changed in place by a view of itself")


def float_target(site: Site) -> None:
    """For an operation whose result has the dtype of its first operand in Numba, and a float's in NumPy."""
    needs_floats = site.step.key is operator.itruediv or FLOAT in site.step.traits
    if needs_floats and site.operands[0].outer == traits.ARRAY and not site.operands[0].surely_float:
        site.refuse("an array that may not hold floats gets a float result; make it one of floats")


def no_list(site: Site) -> None:
    if kinds.was_list(site.step.result):
        site.refuse("np.asarray is given a list and a dtype; leave out the dtype")


def one_dimension(site: Site) -> None:
    if getattr(site.operands[0].kind, "ndim", 1) != 1:
        site.refuse("Python and NumPy treat the rows of a table differently; loop over them")


def beside_none(site: Site) -> None:
    if traits.NONE not in (operand.outer for operand in site.operands):
        site.refuse("`is` compiles only beside None; use ==")


def whole_generator(site: Site) -> None:
    for source in site.operands:
        if isinstance(source.kind, types.Generator | kinds.Lazy) and not _CALL.search(source.variable.name):
            site.refuse("an iterator is kept in a variable; loop over the call itself, or make a list of it")
        if isinstance(source.kind, types.Generator) and owns_memory(source.kind) and site.lower.leaves_a_loop_early():
            site.refuse("leaving a generator early would leak the arrays that it holds")


def as_assumed(site: Site) -> None:
    """A helper is compiled once for all its callers, and each must pass what it assumes."""
    assert site.step.callee is not None
    for operand in site.operands:
        if hidden := traits.concealed(operand.inherited, operand.kind):
            site.refuse(f"a function is passed {min(map(str, hidden))}; convert it with int() or float()")
    for argument in site.step.callee.python_only:
        passed = site.step.passed_as(argument)
        if NUMPY in passed:
            site.refuse("a function that computes with booleans is passed a NumPy number; convert it with int()")
        site.summary.python_only.update(trait for trait in passed if isinstance(trait, int))


def has_truth(site: Site) -> None:
    if site.operands[0].outer == traits.SYMBOL:
        site.refuse("a string or an enum is used as a condition; compare it with ==")
