"""All that users' functions may do when compiled. Whatever is not listed here runs as plain Python.

A `Rule` says which operands an operation takes, what its result may be in Python (see `traits`), and which `guards` it
needs. What Numba lacks is in `operations`. To add a construct that it has, check that Numba agrees with Python on all
that the rule takes, add a line here, and add the construct to the generated functions of
tests/compiler/test_agreement.py.
"""

import math
import operator
from collections.abc import Callable, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.core import inline_closurecall

from mdpkit.compiler.backend import guards, traits
from mdpkit.compiler.backend.guards import Site
from mdpkit.compiler.backend.traits import (
    ARRAY,
    BOOL,
    FIXED_LIST,
    FLOAT,
    INT,
    LIST,
    MAYBE_BOOL,
    MIXED,
    NUMPY,
    RANGE,
    SET,
    TEXT,
    TUPLE,
    Step,
    Traits,
)
from mdpkit.compiler.backend.unbound import require_assigned
from mdpkit.compiler.primitives import add_closeness, add_scaled, indexable, weighed, weighed_closeness

# The hidden traits of a result.


def fresh(step: Step) -> Traits:
    """It is just what its type says, like that of `len`."""
    return frozenset()


def derived(step: Step) -> Traits:
    """It is what its type says, but it is NumPy's if an operand is, like that of `<`."""
    return step.inherited - {MIXED, MAYBE_BOOL, *traits.NARROW}


def promoted(step: Step) -> Traits:
    """It is a float if an operand is one, and otherwise of the operands' own type, like that of `+`."""
    if step.surely_float:
        return derived(step)
    stays_bool = all(operand.maybe_bool for operand in step.operands) and step.inherited & {NUMPY, MAYBE_BOOL}
    return step.inherited - {MAYBE_BOOL} | ({MIXED, MAYBE_BOOL} if stays_bool else {MIXED})


def totalled(step: Step) -> Traits:
    """The same, but bools and narrow ints become int64, as in `np.sum`."""
    return promoted(step) - {MAYBE_BOOL, *traits.NARROW}


def gathered(step: Step) -> Traits:
    """It holds the operands as they are, like a tuple."""
    return step.inherited


def chosen(step: Step) -> Traits:
    """It is one of the operands, or a list of them, cast to a common type, like that of `max`."""
    target = step.result.dtype if step.key == "build_list" else step.result
    return step.inherited.union(*(traits.widened(operand.kind, target) for operand in step.operands))


def item(step: Step) -> Traits:
    """It is a part of the first operand."""
    first = step._replace(operands=step.operands[:1])
    return chosen(first) if step.key == "getitem" else first.inherited


def returned(step: Step) -> Traits:
    """It is what a helper function returns."""
    assert step.callee is not None
    sources = (step.passed_as(trait) if isinstance(trait, int) else {trait} for trait in step.callee.returned)
    return frozenset().union(*sources)


def operated(step: Step) -> Traits:
    """It is what one of mdpkit's own `operations` says."""
    own: Traits = step.operation.hidden
    return own | (
        returned(step) if step.callee else step._replace(operands=step.operands[step.operation.sources]).inherited
    )


class Rule(NamedTuple):
    takes: Set[str] | None
    """The traits that its operands may have, or None if it only hands them on."""
    gives: Callable[[Step], Traits]
    guards: tuple[Callable[[Site], None], ...] = ()
    most: float = math.inf
    """The most operands."""


def _each(keys: Any, rule: Rule) -> dict[Any, Rule]:
    return dict.fromkeys(keys, rule)


def _named(module: Any, names: str, rule: Rule) -> dict[Any, Rule]:
    return {getattr(module, name): rule for name in names.split()}


NARROW = traits.NARROW.keys()
BOOLS = {BOOL, MAYBE_BOOL}
WHOLE = {INT, *BOOLS, *NARROW}
REAL = {INT, FLOAT, MIXED}
NUMBER = WHOLE | REAL
SEQUENCE = {TUPLE, LIST, FIXED_LIST, ARRAY, RANGE, traits.ROW, traits.TABLE}
ARRAY_LIKE = {TUPLE, LIST, FIXED_LIST, ARRAY}
DTYPE = {traits.FLOAT_TYPE, traits.WHOLE_TYPE}
ANY = traits.KNOWN
LIST_ITEM = ANY - {MAYBE_BOOL, traits.SLICE, *NARROW}  # a list that is changed cannot pass these traits on

_ARITHMETIC = (guards.narrow_range, guards.exact_arithmetic)
_COMPARISONS = "lt le gt ge eq ne"

# Operators, methods and attributes, by the first operand that is not a number. An array among the operands goes first.
OPERATIONS: dict[str | None, dict[Any, Rule]] = {
    None: {
        operator.add: Rule(
            NUMBER, promoted, (partial(guards.no_overflow, "sadd"), guards.bools_add_as_ints, *_ARITHMETIC)
        ),
        operator.sub: Rule(
            NUMBER, promoted, (partial(guards.no_overflow, "ssub"), guards.no_numpy_bools, *_ARITHMETIC)
        ),
        operator.mul: Rule(
            NUMBER, promoted, (partial(guards.no_overflow, "smul"), guards.bools_multiply, *_ARITHMETIC)
        ),
        operator.truediv: Rule(NUMBER, derived, (guards.exact_quotient,)),
        operator.floordiv: Rule(NUMBER, promoted, (guards.negatable, guards.no_numpy_bools, *_ARITHMETIC)),
        operator.mod: Rule(NUMBER, promoted, (guards.no_numpy_bools, *_ARITHMETIC)),
        operator.pow: Rule(NUMBER, promoted, (guards.small_power, guards.finite, guards.no_numpy_bools, *_ARITHMETIC)),
        operator.neg: Rule(NUMBER, promoted, (guards.negatable, guards.no_numpy_bools, guards.narrow_range)),
        operator.pos: Rule(NUMBER, promoted, (guards.no_numpy_bools,)),
        operator.not_: Rule(NUMBER, fresh),
        operator.invert: Rule({INT}, promoted),
        operator.lshift: Rule(
            WHOLE, promoted, (guards.short_shift, guards.no_bits_lost, guards.no_numpy_bools, guards.narrow_range)
        ),
        operator.rshift: Rule(WHOLE, promoted, (guards.short_shift, guards.no_numpy_bools, guards.narrow_range)),
        **_named(operator, "and_ or_ xor", Rule(WHOLE, promoted, (guards.narrow_range,))),
        **_named(operator, _COMPARISONS, Rule(NUMBER, derived, (guards.exact_comparison,))),
        **_each([".bit_length()", ".bit_count()"], Rule({INT}, fresh)),
    },
    TUPLE: {
        operator.add: Rule(ANY - {FIXED_LIST}, gathered),
        **_named(operator, _COMPARISONS, Rule({TUPLE} | WHOLE, derived)),
    },
    LIST: {
        operator.add: Rule(ANY, gathered, (guards.same_items,)),
        operator.mul: Rule(ANY, gathered, (guards.no_narrowing,)),
        operator.not_: Rule(ANY, fresh),
        "setitem": Rule(LIST_ITEM, fresh, (guards.simple_index, guards.kept_in_list)),
        **_each([".append()", ".insert()"], Rule(LIST_ITEM, fresh, (guards.kept_in_list, guards.no_narrowing))),
        **_each([operator.iadd, ".extend()"], Rule(LIST_ITEM, gathered, (guards.same_items,))),
        **_each([".pop()", ".copy()", ".reverse()"], Rule(ANY, item, (guards.no_narrowing,))),
        ".remove()": Rule({LIST, INT}, fresh, (guards.no_narrowing,)),
        ".sort()": Rule({LIST, TUPLE} | NUMBER, fresh, (guards.no_nan,)),
    },
    SET: {operator.contains: Rule({SET, TUPLE, INT}, fresh, (guards.no_narrowing,))},
    RANGE: {operator.contains: Rule({RANGE, INT}, fresh)},
    ARRAY: {
        **_named(
            operator,
            "add sub mul floordiv mod neg matmul",
            Rule({ARRAY, BOOL} | REAL, promoted, (guards.not_only_bools, guards.exact_arrays)),
        ),
        operator.truediv: Rule({ARRAY, BOOL} | REAL, derived, (guards.not_only_bools,)),
        operator.pow: Rule({ARRAY} | REAL, promoted, (guards.array_power, guards.exact_arrays)),
        **_named(
            operator,
            "iadd isub imul itruediv",
            Rule({ARRAY, BOOL} | REAL, item, (guards.in_place, guards.float_target)),
        ),
        **_named(operator, "and_ or_ xor invert", Rule({ARRAY, BOOL}, derived)),
        **_named(operator, _COMPARISONS, Rule({ARRAY} | NUMBER, derived)),
        operator.contains: Rule({ARRAY} | WHOLE, fresh, (guards.one_dimension, guards.no_narrowing)),
        "setitem": Rule(ANY, fresh, (guards.simple_index, guards.kept_in_array)),
        **_each([".shape", ".size", ".ndim"], Rule(ANY, fresh)),
        **_each([".T", ".copy()", ".ravel()", ".flatten()", ".reshape()"], Rule({ARRAY, TUPLE} | NUMBER, item)),
        ".astype()": Rule({ARRAY} | NUMBER | DTYPE, derived),
    },
}

# The same for any operand, and the constructs of the language.
CONSTRUCTS: dict[Any, Rule] = {
    "assign": Rule(None, chosen, (guards.exact_cast,)),
    "return": Rule(ANY, chosen, (guards.exact_cast,)),
    "field": Rule(None, item),
    "build_tuple": Rule(None, gathered),
    "build_list": Rule(ANY, chosen, (guards.exact_cast,)),
    "build_set": Rule({TUPLE, INT}, fresh),
    **_each(["getitem", "static_getitem"], Rule(ANY - {TEXT}, item, (guards.simple_index,))),
    **_each(["getiter", "exhaust_iter"], Rule(ANY - {SET, TEXT}, item, (guards.whole_generator,))),
    **_each(["iternext", "pair_first", "pair_second"], Rule(ANY, item)),
    **_named(operator, "is_ is_not", Rule(ANY, fresh, (guards.beside_none,))),
    "helper": Rule(None, operated, (guards.as_assumed,)),
    "operation": Rule(None, operated, (guards.whole_generator, guards.alike_in_numpy)),
    "exception": Rule(ANY, fresh),
}

FUNCTIONS: dict[Any, Rule] = {
    bool: Rule(NUMBER | {TUPLE, LIST, traits.NONE, traits.SYMBOL, traits.ROW}, fresh, (guards.has_truth,)),
    int: Rule(NUMBER, fresh, (guards.fits_an_int,)),
    float: Rule(NUMBER, fresh),
    len: Rule(ANY, fresh),
    abs: Rule({ARRAY} | NUMBER - BOOLS, promoted, (guards.negatable,)),
    round: Rule(NUMBER, fresh, (guards.fits_an_int, guards.exact_ints), most=1),
    divmod: Rule({INT}, promoted, (guards.negatable,)),
    pow: Rule(REAL, promoted, (guards.float_result, guards.finite, guards.exact_arithmetic)),
    sum: Rule(SEQUENCE | NUMBER - NARROW, totalled, (guards.one_dimension, guards.exact_total)),
    **_each([min, max], Rule(SEQUENCE | NUMBER, chosen, (guards.one_dimension, guards.exact_cast))),
    **_each([any, all], Rule(SEQUENCE | NUMBER, fresh, (guards.one_dimension,))),
    sorted: Rule(SEQUENCE | NUMBER, item, (guards.one_dimension, guards.no_nan)),
    range: Rule(WHOLE, fresh, (guards.short_range,)),
    slice: Rule({INT, traits.NONE, *NARROW}, fresh),
    **_each([tuple, list, zip], Rule(ANY - {SET, TEXT}, gathered, (guards.whole_generator,))),
    enumerate: Rule(ANY - {SET, TEXT}, item, (guards.whole_generator, guards.no_narrowing)),
    **_named(math, "floor ceil trunc", Rule(NUMBER, fresh, (guards.fits_an_int, guards.exact_ints))),
    **_named(math, "isnan isinf isfinite", Rule(NUMBER, fresh)),
    **_named(math, "gcd comb factorial", Rule({INT}, fresh, (guards.exact_ints,))),
    # Python has its own gamma, lgamma and hypot, whose last bits differ from those of the C library that Numba calls.
    **_named(
        math,
        "exp expm1 log log1p log2 log10 sqrt pow fabs erf erfc degrees radians "
        "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
        Rule(NUMBER, fresh, (guards.finite,)),
    ),
    # What mdpkit and Numba themselves write into a function.
    **_each(
        [
            indexable,
            add_scaled,
            add_closeness,
            weighed,
            weighed_closeness,
            require_assigned,
            inline_closurecall.length_of_iterator,
        ],
        Rule(ANY, fresh),
    ),
    inline_closurecall.unsafe_empty_inferred: Rule(ANY, fresh),
}

# Each is also allowed as a method of an array, where it is one. A limit on the operands rules out `out=`.
NUMPY_FUNCTIONS: dict[Any, Rule] = {
    **_named(np, "zeros ones empty", Rule({TUPLE, INT, traits.NARROW_TYPE, *NARROW} | DTYPE, fresh)),
    **_named(np, "zeros_like ones_like", Rule({ARRAY} | NUMBER | DTYPE, promoted)),
    **_named(np, "array asarray full copy", Rule(ARRAY_LIKE | NUMBER | DTYPE, promoted, (guards.no_list,))),
    np.arange: Rule({INT} | DTYPE, fresh, (guards.exact_ints,)),
    np.linspace: Rule(REAL, fresh),
    np.float64: Rule(NUMBER, fresh),
    np.int64: Rule(NUMBER, fresh, (guards.fits_an_int,)),
    **_named(
        np,
        "exp expm1 log log1p log2 log10 sqrt sin cos tan arctan sinh cosh tanh isnan isinf isfinite",
        Rule({ARRAY} | REAL, fresh, most=1),
    ),
    **_named(np, "abs sign floor ceil", Rule({ARRAY} | REAL, promoted, (guards.exact_ints,), most=1)),
    **_named(np, "minimum maximum", Rule({ARRAY} | REAL, promoted, (guards.exact_comparison,), most=2)),
    np.clip: Rule({ARRAY, traits.NONE} | REAL, promoted, (guards.exact_comparison, guards.float_target), most=3),
    np.where: Rule({ARRAY, BOOL} | REAL, promoted, (guards.exact_comparison,)),
    np.power: Rule({ARRAY} | REAL, promoted, (guards.array_power, guards.exact_arrays), most=2),
    **_named(np, "square diff", Rule({ARRAY} | REAL, promoted, (guards.exact_arrays,), most=1)),
    np.dot: Rule({ARRAY, FIXED_LIST} | REAL, promoted, (guards.exact_arrays,), most=2),
    np.sum: Rule({ARRAY, FIXED_LIST} | NUMBER, totalled, (guards.exact_arrays,), most=2),
    **_named(np, "prod cumsum", Rule({ARRAY, FIXED_LIST} | NUMBER, totalled, (guards.exact_arrays,), most=1)),
    **_named(np, "min max amin amax", Rule({ARRAY, FIXED_LIST} | NUMBER, item, most=1)),
    np.sort: Rule({ARRAY} | NUMBER, item, (guards.one_dimension,), most=1),
    **_named(np, "mean argmin argmax any all count_nonzero", Rule({ARRAY, FIXED_LIST} | NUMBER, fresh, most=1)),
    np.searchsorted: Rule({ARRAY, FIXED_LIST, TEXT} | NUMBER, fresh, (guards.exact_comparison,)),
    np.interp: Rule(ARRAY_LIKE | REAL, fresh, most=3),
}
_METHODS = "sum prod cumsum min max mean argmin argmax any all dot clip"
OPERATIONS[ARRAY] |= {f".{name}()": NUMPY_FUNCTIONS[getattr(np, name)] for name in _METHODS.split()}


def rule_for(step: Step) -> Rule | None:
    for table in (CONSTRUCTS, FUNCTIONS, NUMPY_FUNCTIONS):
        if step.key in table:
            return table[step.key]
    containers = [operand.outer for operand in step.operands if operand.outer not in (BOOL, INT, FLOAT)]
    is_operator = not isinstance(step.key, str)
    owner = ARRAY if is_operator and ARRAY in containers else next(iter(containers), None)
    return OPERATIONS.get(owner, {}).get(step.key)


def hidden_in_result(step: Step, rule: Rule) -> Traits:
    from_numpy = step.key in NUMPY_FUNCTIONS or (str(step.key).endswith("()") and step.operands[0].outer == ARRAY)
    return rule.gives(step) | {NUMPY} if from_numpy else rule.gives(step)
