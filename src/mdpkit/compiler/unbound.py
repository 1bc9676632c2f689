"""Make compiled code raise where it reads a variable that was never assigned. Numba would read 0, or crash."""

from typing import Any

from numba.core import analysis, compiler_machinery, ir, ir_utils
from numba.extending import register_jitable


@register_jitable
def _require(assigned: bool) -> None:
    if not assigned:
        raise UnboundLocalError("a variable is read before it is assigned")


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class GuardUnbound(compiler_machinery.FunctionPass):  # type: ignore[misc]
    """Gives a flag to each variable that some path reads before assigning it."""

    _name = "mdpkit_guard_unbound"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        blocks = state.func_ir.blocks
        entry, uses = blocks[min(blocks)], analysis.compute_use_defs(blocks)
        live = analysis.compute_live_map(analysis.compute_cfg_from_blocks(blocks), blocks, uses.usemap, uses.defmap)
        scope = entry.scope
        flags = {name: scope.redefine(f"assigned_{name}", entry.loc) for name in sorted(live[min(blocks)])}

        def guard(name: str, loc: Any) -> list[Any]:
            function, result = scope.make_temp(loc), scope.make_temp(loc)
            call = ir.Expr.call(function, [flags[name]], (), loc)
            return [ir.Assign(ir.Global("_require", _require, loc), function, loc), ir.Assign(call, result, loc)]

        for block in blocks.values():
            body = [ir.Assign(ir.Const(False, entry.loc), flag, entry.loc) for flag in flags.values() if block is entry]
            for inst in block.body:
                read = [variable.name for variable in inst.list_vars()]
                if assigned := inst.target.name if isinstance(inst, ir.Assign) else None:
                    read = list(analysis.compute_use_defs({0: _alone(inst, scope)}).usemap[0])
                body += [step for name in read if name in flags for step in guard(name, inst.loc)] + [inst]
                if assigned in flags:
                    body.append(ir.Assign(ir.Const(True, inst.loc), flags[assigned], inst.loc))
            block.body = body
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        return bool(flags)


def _alone(inst: Any, scope: Any) -> Any:
    block = ir.Block(scope, inst.loc)
    block.append(inst)
    return block
