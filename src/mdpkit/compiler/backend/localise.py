"""Make a function take all that it reads from a further argument, and its strings as words. This needs no source."""

import dataclasses
from typing import Any

from numba.core import compiler_machinery, ir, ir_utils, postproc

from mdpkit.compiler.backend.objects import giving, with_words

SCOPE = "_mdpkit_scope"
"""The name of that argument."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in a function's globals or closure for a part of its scope."""

    name: str


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class Localise(compiler_machinery.FunctionPass):  # type: ignore[misc]
    _name = "mdpkit_localise"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function, gives = state.func_ir, state.func_id.func.gives
        for block in function.blocks.values():
            _drop_message(block)
        entry = function.blocks[min(function.blocks)]
        scope = entry.scope.make_temp(entry.loc)  # Numba may have dropped the argument's own variable as unused
        entry.prepend(ir.Assign(ir.Arg(SCOPE, 0, entry.loc), scope, entry.loc))
        function._definitions = ir_utils.build_definitions(function.blocks)
        assignments = [each for block in function.blocks.values() for each in block.find_insts(ir.Assign)]
        options = {name for each in assignments for name in _options_in(function, each.value)}
        for each in assignments:
            if type(key := _constant_index(function, each.value)) is str:
                each.value = ir.Expr.getattr(each.value.value, f"[{key}]", each.loc)
        for each in assignments:
            node = each.value
            if isinstance(node, ir.Global | ir.FreeVar) and isinstance(node.value, Slot):
                each.value = ir.Expr.getattr(scope, node.value.name, each.loc)
            elif isinstance(node, ir.Const) and each.target.name not in options:
                constant = tuple(node.value) if isinstance(node.value, frozenset) else node.value
                if (worded := with_words(constant)) != constant:
                    each.value = ir.Global("text", worded, each.loc)
        if gives:
            for block in function.blocks.values():
                block.body = [new for old in block.body for new in _conformed(old, block.scope, gives)]
        function._definitions = ir_utils.build_definitions(function.blocks)
        postproc.PostProcessor(function).run()
        return True


def _constant_index(function: Any, node: Any) -> Any:
    if getattr(node, "op", None) != "getitem":
        return node.index if getattr(node, "op", None) == "static_getitem" else None
    node = ir_utils.guard(ir_utils.get_definition, function, node.index)
    return node.value if isinstance(node, ir.Const) else None


def _drop_message(block: Any) -> None:
    """Whatever compiled code raises, Python is asked again, so the exception need not be built."""
    if isinstance(block.terminator, ir.Raise):
        yields = [i for i, each in enumerate(block.body) if isinstance(getattr(each, "value", None), ir.Yield)]
        raising = ir.StaticRaise(ValueError, ("it raises an exception",), block.terminator.loc)
        arguments = [each for each in block.body if isinstance(getattr(each, "value", None), ir.Arg)]
        block.body = [*(block.body[: yields[-1] + 1] if yields else arguments), raising]


def _options_in(function: Any, node: Any) -> list[str]:
    """The variables of a call that may hold a string for NumPy, as in side="right"."""
    if getattr(node, "op", None) != "call":
        return []
    callee = ir_utils.guard(ir_utils.get_definition, function, node.func)
    name = callee.attr if getattr(callee, "op", None) == "getattr" else isinstance(callee, ir.Global) and callee.name
    return [variable.name for variable in node.list_vars()] if name == "searchsorted" else []


def _conformed(statement: Any, scope: Any, gives: Any) -> list[Any]:
    node, loc = getattr(statement, "value", None), statement.loc
    if not isinstance(node, ir.Yield):
        return [statement]
    function, item = scope.make_temp(loc), scope.make_temp(loc)
    call = ir.Expr.call(function, [node.value], (), loc)
    node.value = item
    return [ir.Assign(ir.Global("given", giving(gives), loc), function, loc), ir.Assign(call, item, loc), statement]
