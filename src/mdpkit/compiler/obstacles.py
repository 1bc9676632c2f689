"""Say in plain words why a model cannot run compiled."""

import linecache
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mdpkit.errors import is_users_file

REFUSAL = "mdpkit declines: "
"""Marks our own reasons in Numba's reports."""

_CAUSES = {
    f"{REFUSAL}(.*)": r"\1",
    "a state or an action has the type.*": r"\g<0>",
    r"Untyped global name '(\w+)'": r"it uses \1, which is not a number, an array, a tuple or a plain function",
    "pyobject|Cannot determine Numba type": "a value, perhaps in params, is not a number, an array or a tuple",
    r"Unknown attribute '(\w+)'": r"compiled code has no \1",
    r">>> (\w+\(.*)": r"compiled code has no \1",
    "n[o']t unify": "one name, or the result, takes values of different types",
    "use of yield in a closure": "it has a generator expression; use a list comprehension",
}


class Obstacle(Exception):
    """Its message names the user's line and the cause."""


class Difference(Obstacle):
    """Compiled code has given another answer than Python."""


class Unfaithful(ArithmeticError):
    """Compiled code would part from Python here. The arguments are the cause, the file and the line."""


def place_of(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return repr(function) if code is None else _quote(code.co_filename, code.co_firstlineno)


def _quote(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{Path(file).name}, line {line}" + (f" ({text})" if text else "")


def explain(error: Exception, suspect: Callable[..., Any], *, started: bool) -> str:
    """Numba's report, cut down to the user's line and the cause. `suspect` is blamed where the report has no line."""
    if isinstance(error, Unfaithful):
        cause, file, line = error.args
        return f"{_quote(file, line)}: {cause}."
    if started:
        return f"{place_of(suspect)}: compiled code cannot follow it: {error}."
    report = re.sub(r"\x1b\[\d+m", "", str(error))  # without colours
    machinery = re.compile(r"unknown location|numba[/\\]")
    places = [
        (file, int(n))
        for file, n in re.findall(r'File "(.+?)", line (\d+)', report)
        if is_users_file(file) and not machinery.search(file)
    ]
    place = _quote(*places[0]) if places else place_of(suspect)
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, report):
            return f"{place}: {found.expand(cause)}."
    return f"{place}: Numba cannot compile this."
