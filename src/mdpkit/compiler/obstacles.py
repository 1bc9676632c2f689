"""Say in plain words why a model cannot run compiled."""

import linecache
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mdpkit.compiler.capture import code_of
from mdpkit.errors import is_users_file

REFUSAL = "mdpkit declines: "
"""Marks our own reasons in Numba's reports."""

NUMBA_REMEDY = "Upgrade mdpkit, or downgrade Numba."
NO_ROOM = "a tuple, or a list that becomes one, is too long"

_CAUSES = {
    f"{REFUSAL}(.*)": r"\1",
    r"Untyped global name '(\w+)'": r"compiled code has no \1",
    r"unusable\((.*?)\)": r"it uses a value of params or of a tuple, and \1",
    r"Unknown attribute '(\w+)'": r"compiled code has no \1",
    "n[o']t unify": "one name, or the result, takes values of different types",
    r">>> (?![^(]*\((?:Dynamics|Inline))((?:<built-in function )?\w+>?\(.*)": r"compiled code has no \1",
    "use of yield in a closure|YIELD_FROM": "this generator cannot be compiled here, or its source is not at hand",
}


class Obstacle(Exception):
    """Its message names the user's line and the cause."""


class Uncompilable(Obstacle):
    """It was met in compiling, and not in running."""


class Difference(Obstacle):
    """Compiled code has given another answer than Python."""


class Unfaithful(ArithmeticError):
    """Compiled code would part from Python here. The arguments are the cause, the file and the line."""


def place_of(function: Any) -> str:
    code = code_of(function)
    return repr(function) if code is None else _quote(code.co_filename, code.co_firstlineno)


def _quote(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{Path(file).name}, line {line}" + (f" ({text})" if text else "")


def explain(error: Exception, suspect: Callable[..., Any], *, started: bool) -> str:
    """Numba's report, cut down to the user's line and the cause. `suspect` is blamed where the report has no line."""
    if isinstance(error, Unfaithful):
        cause, file, line = error.args
        return f"{_quote(file, line) if file else place_of(suspect)}: {cause}."
    if started:
        return f"{place_of(suspect)}: compiled code cannot follow it: {error}."
    report = re.sub(r"\x1b\[\d+m", "", str(error))  # without colours
    machinery = re.compile(r"unknown location|<string>|numba[/\\]")
    places = [
        (file, int(n))
        for file, n in re.findall(r'File "(.+?)", line (\d+)', report)
        if is_users_file(os.path.abspath(file)) and not machinery.search(file)
    ]
    place = _quote(*places[0]) if places else place_of(suspect)
    for pattern, cause in _CAUSES.items():
        if found := list(re.finditer(pattern, report)):
            return f"{place}: {found[-1].expand(cause)}."  # the innermost
    return f"{place}: Numba cannot compile this."
