"""Compiled functions give Python's answer or none. These tests bypass the sampled check, to try the list alone."""

import dataclasses
import enum
import functools
import itertools
import linecache
import math
import random
import textwrap
import types
import warnings
from typing import NamedTuple

import numba
import numpy as np
import pytest

from mdpkit.compiler.backend.arguments import flatten
from mdpkit.compiler.backend.entries import entry_for
from mdpkit.compiler.capture import Capture
from mdpkit.compiler.obstacles import REFUSAL


class Point(NamedTuple):
    x: int
    y: float


class Cycle(NamedTuple):
    x: int
    y: int

    def __getitem__(self, i):
        return self.y


class Colour(enum.Enum):
    RED = 0.5
    BLUE = 2


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 3


@dataclasses.dataclass(frozen=True)
class Box:
    width: int
    depth: float = 0.5


class Meter:
    rate = 3

    def __init__(self):
        self.steps = [2, 5]

    @property
    def first(self):
        return self.steps[0]

    def read(self, n, plus=1):
        return self.scaled(n) + self.first + plus

    def __call__(self, n):
        return self.scaled(n) - 1

    def scaled(self, n):
        return self.rate * n


CONSTANTS = {
    "itertools": itertools,
    "dataclasses": dataclasses,
    "Colour": Colour,
    "Size": Size,
    "Box": Box,
    "METER": Meter(),
    "SCALED": functools.partial(lambda m, n, by: m - n * by, 7, by=2),
    "SPACE": types.SimpleNamespace(n=3, inner={"fee": 2, "rate": 0.25}),
    "CHANCES": {0: 0.25, 1: 0.5, 3: 1, -7: 2**40, 2.5: 0.125},
    "ROUTES": {"up": [1], "down": [2, 3], "stay": []},
    "CELLS": {(0, 1): 4, (1, 0): 5, (2, 3): 6},
    "WALLS": {(0, 1), (1, 1)},
    "NAMES": ("up", "down", "stay"),
    "SHADES": [Colour.RED, Colour.BLUE],
    "Cycle": Cycle,
    "CYCLE": Cycle(1, 2),
    "math": math,
    "np": np,
    "Point": Point,
    "BYTES": np.array([1, 100, 200], np.uint8),
    "WORDS": np.array([7, -(2**31), 2**30], np.int32),
    "INTS": np.array([3, -1, 2**62]),
    "FLOATS": np.array([0.5, -2.0, 3.25]),
    "TABLE": np.arange(6.0).reshape(3, 2),
    "SINGLES": np.array([0.1, 0.2], np.float32),
    "MATRIX": np.eye(2).view(np.matrix),
    "LISTED": [1, 0.5, 2**40],
    "PAIRS": [(0, 1), (2, 3)],
    "SHORT": [3],
    "NEXT": ((1, 5), (2,), (), (3, 0, 4)),
    "LEGS": (((1, 0.5), (2, 1.5)), ((0, 2.5),)),
    "LONG": tuple(range(100)),
    "UNLIKE": ["up", (1, 2)],
    "HALF": np.float64(0.5),
}
HELPERS = """
def twice(n): return n + n
def count(m, n): return (m > 0) + (n > 0)
def positive(i): return FLOATS[i] > 0
def upto(n):
    for i in range(n): yield i
def twice_upto(n):
    yield from upto(n)
    yield from (i * i for i in range(n))
"""
INTS = [0, 1, -1, 2, 3, -7, 64, 2**31, 2**53 + 1, -(2**53) - 1, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 0.5, -1.5, 3.0, 0.1, 2.0**53, 1e300, -1e-300, math.inf, math.nan]
SMALL = [(0, 1, 0.5), (1, 0, -1.5), (2, 3, 3.0), (1, 1, 0.1)]


def define(bodies):
    """One function of two ints and a float, whose first argument picks the body. A body ends in an expression."""
    source = HELPERS + "def f(case, a, b, x):\n"
    for case, body in enumerate(bodies):
        *lines, last = body.split("; ")
        source += f"    if case == {case}:\n" + textwrap.indent("\n".join([*lines, f"return float({last})\n"]), " " * 8)
    scope = dict(CONSTANTS)
    source += "    return 0.0\n"
    file = f"<cell {len(linecache.cache)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # as a notebook does
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        exec(compile(source, file, "exec"), scope)
    return scope["f"]


def apply(function, arguments):
    return function(*arguments)


def compile_directly(function, example=(0, 0, 0, 0.0)):
    captured, leaves = Capture([function], room=8, fixed=False).of(function), []
    entry = entry_for(apply, flatten((captured, example), leaves), leaves)
    return lambda *arguments: entry.call(captured.words, *arguments)


def share_answered(bodies, inputs):
    """Fails if compiled code gives an answer that is not Python's."""
    plain = define(bodies)
    compiled, answered = compile_directly(plain), 0
    for case, body in enumerate(bodies):
        for arguments in inputs:
            try:
                found = compiled(case, *arguments)
            except Exception:
                continue
            with np.errstate(all="ignore"):
                expected = plain(case, *arguments)
            assert found == pytest.approx(expected, rel=1e-15, abs=0, nan_ok=True), (body, arguments)
            answered += 1
    return answered / (len(bodies) * len(inputs))


# The forms of expression, by what they give: an int, any number, or a truth value.
FORMS = {
    "i": [
        *(f"({{i}} {operator} {{i}})" for operator in ["+", "-", "*", "//", "%", "&", "|", "^"]),
        *("({i} << b % 70)", "({i} >> b % 70)", "({i} ** (b % 5 - 1))", "(-{i})", "(~a)", "abs(a)", "({i} + {c})"),
        *("min({i}, {i})", "max({i}, {i}, 2)", "int({n})", "round({n})", "math.floor({n})", "math.ceil({n})"),
        *("({i} if {c} else {i})", "sum((a, b, int({n})))", "divmod(a, b)[1]", "({c} * {i})", "a.bit_length()"),
        *("({i}, {i})[b % 3]", "len(range(a, b)) % 1000", "math.gcd(a, b)", "({i} or {i})", "({c} + {c})"),
    ],
    "n": [
        *(f"({{n}} {operator} {{n}})" for operator in ["+", "-", "*", "/", "//", "%"]),
        *("{i}", "{i}", "min({n}, {n})", "max({n}, {n})", "({n} if {c} else {n})", "(-{n})", "float({n})"),
        *("({n} % 7)", "math.sqrt({n})", "(a, x)[b % 2]", "({n} or {n})", "({i} / {i})", "abs(x)", "(x ** 5)"),
    ],
    "c": [
        *(f"({{n}} {operator} {{n}})" for operator in ["<", "<=", "==", "!=", ">", ">="]),
        *("(not {n})", "({c} and {c})", "({c} | {c})", "({i} in (0, 1, a))", "((a, b) < (b, 1))", "bool({n})"),
    ],
}
LEAVES = {
    "i": ["a", "b", "a", "b", "1", "3", "-2", "2**53", "INTS[b % 3]", "WORDS[a % 3]", "BYTES[b % 3]"],
    "n": ["a", "b", "x", "x", "0.5", "2", "FLOATS[a % 3]", "LISTED[b % 3]"],
    "c": ["(a > 0)", "(x < 1)", "(FLOATS[b % 3] > 0)"],
}


class Expressions:
    def __init__(self, rng, depth):
        self.rng, self.depth = rng, depth

    def __getitem__(self, kind):
        if self.depth == 0:
            return self.rng.choice(LEAVES[kind])
        deeper = Expressions(self.rng, self.rng.randrange(self.depth))
        return f"({self.rng.choice(FORMS[kind]).format_map(deeper)})"


@pytest.mark.parametrize("seed", range(4))
def test_generated_functions_agree_with_python(seed):
    rng = random.Random(seed)
    bodies = [Expressions(rng, 3)[rng.choice("innc")] for _ in range(60)]
    # NumPy's two bytes add up to a type that is refused, and one refusal would stop the whole batch.
    bodies = [body for body in bodies if body.count("BYTES") < 2]
    inputs = SMALL + [(rng.choice(INTS), rng.choice(INTS), rng.choice(FLOATS)) for _ in range(150)]
    assert share_answered(bodies, inputs) > 0.5


# The everyday constructs, around expressions of the forms above.
CONSTRUCTS = [
    "SPACE.inner['fee'] * {i} + SPACE.n + SPACE.inner['rate']",
    "CHANCES.get({n}, -1) + ({n} in CHANCES) + CHANCES[b % 2]",
    "sum(k * p for k, p in CHANCES.items() if k < {n}) + sum(CHANCES.values())",
    "CELLS.get((a, b), 0) + ((a, {i}) in WALLS) + len(ROUTES[NAMES[{i} % 3]]) + sum(ROUTES['down'])",
    "(NAMES[{i} % 3] == 'down') + (NAMES[b % 3] in ('up', 'stay')) + {{'up': 4, 'down': a, 'stay': 0}}[NAMES[b % 3]]",
    "(SHADES[{i} % 2] is Colour.RED) + SHADES[b % 2].value + Size.LARGE * 2 + ({i} == Size.SMALL)",
    "Point(a, x)._replace(y={n}).y + dataclasses.replace(Box(a), width={i}).width + (Box(a) == Box(b))",
    "v# = list((a, b, 3)); v#[b % 3] = {n}; v#.append({i}); w# = v#.pop(0); tuple(v#)[a % 3] - w#",
    "v# = [a, b]; w# = v#; w#[0] = {i}; tuple(v#)[0]",
    "v# = []; for j# in range(b % 4): v#.append(j# + {i}); len(tuple(v#)) + (tuple(v#) == (a, a)) + v#.count(a)",
    "v# = [1, 2, 3]; for j#, w# in enumerate(v#): v#[-1] += w#; tuple(v#)[2] + ({c})",
    "sum((a, 2, 5, 7)[{i} % 9 - 4 : b % 5]) + len(((1, 2) * (b % 3))[:: a % 2 * 2 - 1])",
    "min(j * {n} for j in (1, -2)) + max((j for j in range(b % 3)), default=5)",
    "max(range(3), key=lambda j: abs(j - {i} % 3)) + any(j > {n} for j in (0, 1.5)) + all(1 / j > 9 for j in (1, 0))",
    "sum(j for j in twice_upto({i} % 4)) + math.prod(j + 1 for j in range(b % 4))",
    "sum(i * (m - 2 * n) for i, (m, n) in enumerate(itertools.product(range({i} % 3), [4, 9])))",
    "sum(i * sum(q[1:]) for i, q in enumerate(itertools.product((0, 1), repeat={i} % 4)))",
    "sum(i * sum(q) for i, q in enumerate(itertools.combinations([1, 2, 4, 8], {i} % 6)))",
    "SCALED({i}) + METER.read({n}) - METER.read(b, plus=0.5) + METER(b)",
    "u#, *v#, w# = (a, b, 4, {i}); u# % 5 - w# % 7 + len(v#) + sum(i * j for i, j in enumerate(reversed((1, 5, 2))))",
    "round(({i} % 999) * 0.005, 2) * 1e6 + round(x, b % 4)",
]


@pytest.mark.parametrize("part", range(3))
def test_generated_uses_of_everyday_constructs_agree_with_python(part):
    rng = random.Random(part)
    bodies = []
    while len(bodies) < len(forms := CONSTRUCTS[part::3]):
        body = forms[len(bodies)].format_map(Expressions(rng, 1)).replace("#", str(len(bodies)))
        bodies += [] if "BYTES" in body or "WORDS" in body else [body]  # narrow ints are refused in many of them
    small = [(rng.randrange(-9, 400), rng.randrange(9), rng.choice([0.5, 2.5, 0.145, -1.0])) for _ in range(150)]
    extreme = [(rng.choice(INTS), rng.choice(INTS), rng.choice(FLOATS)) for _ in range(100)]
    assert share_answered(bodies, SMALL + small + extreme) > 0.65


def test_a_tuple_of_tuples_that_differ_in_length_can_be_indexed():
    bodies = [
        "sum(NEXT[a]) + 100 * len(NEXT[b]) + (b in NEXT[a]) + (NEXT[a] == (2,))",
        "(NEXT[a] + (7,))[b % 2 - 1] + NEXT[0][1] + len(NEXT[-2])",
        "u, v = NEXT[0]; u - v + (NEXT[0] < (a, b))",
        "sum(town * 10 + miles for town, miles in LEGS[a % 2])",
    ]
    assert share_answered(bodies, [(a, b, 0.0) for a in range(-4, 4) for b in range(4)]) == 1


GUARDED = [
    "BYTES[a % 3] * 2 * 2",
    "BYTES[0] - b",
    "(BYTES[2] if a else 5) + 100",
    "WORDS[2] * b",
    "(FLOATS[0] > 0) + (FLOATS[a % 3] > 0)",
    "positive(0) + positive(a % 3)",
    "(x < HALF) + (a < HALF)",
    "positive(0) * positive(2) + positive(a % 3)",
    "sum((a, a, b)) // 4",
    "sum([a, a, b]) // 4",
    "abs(a) // 2",
    "-a // 2",
    "a // b",
    "a == x",
    "a > x",
    "max(a, 0.5) - 2**53",
    "(a if b else 0.5) % 2",
    "(max(b, 0.5) * 2**52 + 1) % 2",
    "(twice(max(b, 0.5) * 2**51) + 1) % 2",
    "(LISTED[2] * LISTED[2] + 1) % 2",
    "math.floor(a) % 2",
    "a / 3 - 3002399751580331",
    "sorted([3.0, x, 1.0, 2.0])[0]",
    "c1 = [0.5]; c1.append(a); c1[1] % 2",
    "v1 = np.zeros(2, np.int64); v1[0] = x; v1[0]",
    "v2 = np.zeros(2, np.uint8); v2[0] = a; v2[0]",
    "v3 = np.arange(4) * 1.0; v3 += v3[::-1]; v3[3]",
    "max([i for i in range(a % 2)])",
    "c2 = [0]; c2.extend((0.75,)); sum(c2)",
    "b in [True]",
    "np.sum(TABLE[:, 0] == TABLE[::-1, 0])",
    "x in [1, 2, 3]",
    "(a,) == SHORT",
    "0.999 ** (b % 5000)",
    "sum(1 for q in itertools.product((0, 1), repeat=a % 3 - 1))",
]


def test_guards_raise_where_compiled_code_would_differ():
    inputs = SMALL + [(a, b, x) for a in INTS for b in INTS for x in (0.5, 2.0**53, math.nan)]
    assert share_answered(GUARDED, inputs) > 0.2


EVERYDAY = [
    "count(a, b) + (a == 1) - (b == 0)",
    "int(BYTES[2]) * 100 + WORDS[0] * 2",
    "(a in {1, 2, 3}) + (a in range(2)) + (b in SHORT) + ((a, b) in PAIRS)",
    "np.exp(x) + np.log(a + 1) + np.sqrt(b) + np.minimum(a, x)",
    "np.clip(a - b, 0, 2) + np.clip(x, -1, 0.5) + np.clip(x, None, b) + np.clip(a, 1, None)",
    "np.dot(FLOATS, np.array([1, a, x])) + np.sum(FLOATS * 2) + (FLOATS > 0).sum()",
    "TABLE[:, 1].sum() + TABLE[a].max() + TABLE.shape[0] + np.argmax(FLOATS) + np.searchsorted(TABLE[0], x)",
    "v1 = np.zeros(3); v1[a] = x; v1 += FLOATS; v1 *= 2; v1[1:] = v1[:-1]; v1[2]",
    "np.array([i * x for i in range(3)])[a] + np.array([i for i in range(3)])[a]",
    "c1 = sorted([b, a, 2]); c1.append(4); c1 += [5]; c1[0] + c1.pop() + len(c1) + sum(c1)",
    "c2 = [0.0] * 3; c2[a] = b; sum(c2) + sum(LISTED) + max(LISTED)",
    "t = 0; for i, (m, n) in enumerate(zip((a, b), FLOATS)): t += i * m * n; t",
    "u = 0; for j in upto(b): u += j; u + PAIRS[a % 2][1]",
    "best = None; if a: best = x; 0 if best is None else best + 1",
    "Point(a, x).y * Point(a, x).x + round(x) + math.log(2 + a) + pow(x, 2)",
    "np.sum(np.asarray(LISTED) == np.asarray(LISTED)) + (np.array(LONG) * 2)[a] + np.array(PAIRS)[a % 2, 1]",
    "sum(LONG[a:]) + sum(LONG[-b:200]) + len(LONG[b:a]) + sum(LONG[-200:a]) + PAIRS[a % 2 :][0][1] + len(LONG[150:])",
    "assert a >= 0, f'{a} is negative'; (lambda n: n + b)(a)",
]


# A change through one name, seen through another; and what must happen once, or only in its own branch.
EFFECTS = [
    "rows = [[a, b] for _ in range(2)]; for row in rows: row[0] = 7; rows[1][0]",
    "m = np.zeros((2, 2)); k = sum(i for i in range(3)); for line in m: line += k; m[1, 0]",
    "c1 = [a]; both = (c1, [b]); c1[0] = max(i for i in range(9)); both[0][0]",
    "def g(u, v=1, w=2): return u + 10 * v + 100 * w; g(a, b) + g(a, w=b) * 1000 + g(v=a, u=b) * 1e6",
    "n = a; def h(v=n + 1): return v; n += 5; h() + n",
    "c2 = [1, 2, 3]; match a:;     case 1: c2.pop();     case 2: c2[0] += b; sum(tuple(c2))",
    "c3 = [1, 2]; min((i for i in range(a)), default=c3.pop()) + len(c3)",
]


@pytest.mark.parametrize("bodies", [EVERYDAY, EFFECTS], ids=["everyday", "effects"])
def test_everyday_code_compiles_and_never_falls_back(bodies):
    assert share_answered(bodies, SMALL) == 1


@pytest.mark.parametrize(
    "body",
    [
        "c = [0]; c += [0.75]; sum(c)",
        "c = [0, 0]; c[a] = 0.75; sum(c)",
        "x in {1, 2, 3}",
        "x in range(3)",
        "1 if ~(a == 0) else 0",
        "positive(0) - positive(a)",
        "count(INTS[0], INTS[2])",
        "twice(BYTES[2] + 1)",
        "(BYTES * 3)[2]",
        "sum(BYTES)",
        "np.sqrt(BYTES[2])",
        "np.exp(a > 0)",
        "((FLOATS > 0) + (FLOATS > 1)).sum()",
        "(INTS ** -a)[0]",
        "[i for i in {8, a, 1}][0]",
        "isinstance(max(a, 0.5), int)",
        "(a > 0) is True",
        "try:;     r = a * 2**62; except Exception:;     r = -1; r",
        "(LISTED * 2)[a]",
        "SINGLES[a] <= 0.1",
        "v = np.full(2, max(a, 0.5)); v[0] = 0.5; v[0]",
        "g = upto(3); sum([i for i in g]) + sum([i for i in g])",
        "math.lgamma(x)",
        "math.gamma(x)",
        "math.hypot(x, a)",
        "TABLE.sum()",
        "np.sum(TABLE, 1)[0]",
        "Cycle(a, b)[0]",
        "np.random.random()",
        "d = {0: 1.5}; d[a]",
        "p = itertools.product(range(2), repeat=2); len([q for q in p]) + len([q for q in p])",
        "Colour.RED is 0",
        "np.sum(np.asarray(SHORT, np.int64) == np.asarray(SHORT, np.int64))",
        "print(a); 0",
        "c = [a, b]; c += INTS[:2]; tuple(c)[0]",
        "v = SHORT if a else INTS; len(v)",
        "UNLIKE[1:] == ((1, 2),)",
        "c = [0, 1, 2]; {0: 5, 1: 6, 2: 7}[c.pop()] + len(tuple(c))",
        "def g(*rest): return len(rest); g((a, b))",
        "n = 1; def g():;     nonlocal n;     n += 1;     return n; n + g()",
    ],
)
def test_what_may_differ_is_refused(body):
    with pytest.raises(numba.NumbaError, match=REFUSAL):
        compile_directly(define([body]))


@pytest.mark.parametrize(
    "body",
    [
        "v = FLOATS; v += 1; v[0]",
        "c = LISTED; c += c; len(c)",
        "c = SHORT; c += (1,); len(c)",
        "MATRIX[0, 1]",
        "CYCLE[a]",
        "sum(tuple(BYTES))",
        "1 if NAMES[a] else 0",
        "Box(a)[0]",
        "y = -1; any((y := i) > a for i in range(4)); y",
    ],
)
def test_constants_that_would_change_or_lose_their_type_do_not_compile(body):
    with pytest.raises((numba.NumbaError, AttributeError)):  # Numba's typing raises the latter for the first two
        compile_directly(define([body]))


def test_a_mask_of_the_wrong_length_raises():
    compiled = compile_directly(lambda values, others: values[others > 0][0], (np.ones(2), np.ones(2)))
    assert compiled(np.arange(3.0), np.arange(3.0)) == 1
    with pytest.raises(ArithmeticError, match="a mask's length differs"):
        compiled(np.ones(3), np.ones(2))


def test_a_function_that_keeps_a_count_is_refused():
    calls = 0

    def counting(state):
        nonlocal calls
        calls += 1

    assert "assigns to a variable outside" in Capture([counting], room=8, fixed=False).shapes[0].detail


def test_sums_and_means_agree_with_numpy_in_every_bit():
    def totals(v):
        return v.sum(), np.sum(v[::-1]), v[::2].sum(), np.mean(v) if len(v) else 0.0, v.mean() if len(v) else 0.0

    compiled = compile_directly(totals, (np.ones(2),))
    rng = np.random.default_rng(0)
    for values in [np.full(10, 0.1), *(rng.normal(size=n) for n in [*range(301), 8191, 8192])]:
        assert compiled(values) == totals(values)
    with pytest.raises(ValueError, match="more than 8,192"):  # which sends a job back to plain Python
        compiled(np.ones(20_001))
