"""Make compiled code raise where it reads a variable that was never assigned. Numba would read 0, or crash."""

from typing import Any

from numba.core import analysis, compiler_machinery, ir, ir_utils
from numba.extending import register_jitable


@register_jitable
def require_assigned(assigned: bool) -> None:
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
        entry = blocks[min(blocks)]
        uses = analysis.compute_use_defs(blocks)
        live = analysis.compute_live_map(analysis.compute_cfg_from_blocks(blocks), blocks, uses.usemap, uses.defmap)
        scope = entry.scope
        flags = {name: scope.redefine(f"assigned_{name}", entry.loc) for name in sorted(live[min(blocks)])}

        def guard(name: str, loc: Any) -> list[Any]:
            function, result = scope.make_temp(loc), scope.make_temp(loc)
            call = ir.Expr.call(function, [flags[name]], (), loc)
            return [
                ir.Assign(ir.Global("require_assigned", require_assigned, loc), function, loc),
                ir.Assign(call, result, loc),
            ]

        for block in blocks.values():
            body = []
            if block is entry:
                body += [ir.Assign(ir.Const(False, entry.loc), flag, entry.loc) for flag in flags.values()]
            for inst in block.body:
                for name in sorted(_names_read(inst, scope) & flags.keys()):
                    body += guard(name, inst.loc)
                body.append(inst)
                if isinstance(inst, ir.Assign) and inst.target.name in flags:
                    body.append(ir.Assign(ir.Const(True, inst.loc), flags[inst.target.name], inst.loc))
            block.body = body
        state.func_ir._definitions = ir_utils.build_definitions(blocks)
        return bool(flags)


def _names_read(inst: Any, scope: Any) -> set[str]:
    block = ir.Block(scope, inst.loc)
    block.append(inst)
    return set(analysis.compute_use_defs({0: block}).usemap[0])
