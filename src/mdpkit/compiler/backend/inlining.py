"""Mend how Numba inlines local functions, lambdas and comprehensions, where it would give wrong answers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from numba.core import inline_closurecall, ir, ir_utils

from mdpkit.compiler.backend.operations import refuse
from mdpkit.compiler.shapes import reading_of, signature_of


@contextlib.contextmanager
def faithful_inlining() -> Iterator[None]:
    """For as long as the compiler's lock is held, so that nothing else is compiled meanwhile."""
    remove_dead, arguments = ir_utils.remove_dead, inline_closurecall._get_callee_args
    ir_utils.remove_dead = functools.partial(_keeping_changes, remove_dead)
    inline_closurecall._get_callee_args = functools.partial(_bound_arguments, arguments)
    try:
        yield
    finally:
        ir_utils.remove_dead = remove_dead
        inline_closurecall._get_callee_args = arguments


def _keeping_changes(remove_dead: Any, blocks: Any, args: Any, function: Any, typemap: Any = None, *_: Any) -> Any:
    """Numba would drop `row[0] = 1` if the name `row` is not read again, though another may refer to the same list."""
    names = {variable.name for block in blocks.values() for each in block.body for variable in each.list_vars()}
    return remove_dead(blocks, args, function, typemap, alias_map={}, arg_aliases=names)


def _bound_arguments(otherwise: Any, call: Any, callee: Any, loc: Any, function: Any) -> Any:
    """Numba would ignore keywords, and give the first default to whichever parameter comes next."""
    if getattr(callee, "op", None) != "make_function" or call.vararg:
        return otherwise(call, callee, loc, function)
    code, defaults = callee.code, callee.defaults
    if reading_of(code).assigns_outside and code.co_name != "<listcomp>":  # Numba would misplace the change
        refuse(f"{code.co_name}() assigns to a variable outside itself", loc)
    if isinstance(defaults, ir.Var):
        count = len(function.get_definition(defaults).items)
        defaults = [ir.Expr.static_getitem(defaults, i, None, loc) for i in range(count)]
    signature = signature_of(code)
    given = dict(zip(code.co_varnames[: code.co_argcount][::-1], (defaults or ())[::-1], strict=False))
    with contextlib.suppress(TypeError, KeyError):
        given |= signature.bind_partial(*call.args, **dict(call.kws)).arguments
        if all(isinstance(value, ir.Var | ir.Expr) for value in given.values()):
            return [given[name] for name in signature.parameters]
    refuse(f"the arguments of {code.co_name}() cannot be matched; define it outside the function", loc)
