"""Split a loop's arguments into their layout, which is compiled in, and their leaves: arrays and numbers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from mdpkit.compiler.capture import Captured
from mdpkit.compiler.shapes import Shape


@dataclasses.dataclass(frozen=True)
class Like:
    """An example of a label, which tells compiled code its type."""

    shape: Shape


@dataclasses.dataclass(frozen=True)
class Own:
    """One of mdpkit's functions, written on the primitives."""

    function: Callable[..., Any]


def flatten(argument: Any, leaves: list[Any]) -> Any:
    """Returns the layout, and appends to the leaves. Machine code trusts the layout to give all of their types."""
    kind = type(argument)
    if kind is Captured:
        leaves.append(argument.words)
        return argument.shape
    if isinstance(argument, tuple):
        return kind, *[flatten(member, leaves) for member in argument]
    if kind is Like or kind is Own or argument is None:
        return argument
    leaves.append(argument)
    if isinstance(argument, np.ndarray):
        flags = argument.flags
        order = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"  # as Numba sees it
        return argument.dtype.str, argument.ndim, order, flags.writeable
    if kind is int and not -(2**63) <= argument < 2**63:
        return "uint64"
    if not isinstance(argument, int | float | np.number | np.bool_):
        raise TypeError(f"A compiled loop cannot take a {kind.__name__}.")
    return kind.__name__


def described(layout: Any, modules: set[str]) -> Any:
    """The same in every process. Adds the modules whose source the compiled code depends on."""
    if isinstance(layout, tuple):
        return [described(member, modules) for member in layout]
    if isinstance(layout, Like | Shape):
        return type(layout).__name__, (layout.shape if isinstance(layout, Like) else layout).digest
    named = layout.function if isinstance(layout, Own) else layout
    if not callable(named):
        return layout
    modules.add(named.__module__)
    return named.__module__, named.__qualname__, getattr(named, "_fields", ())
