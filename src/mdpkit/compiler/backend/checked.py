"""Numba's compiler, changed so that a user's function means what it means in Python or fails.

Left alone, Numba lets integers wrap, truncates a float put in a list of ints, gives NaN for math.sqrt(-1), and much
else. So each step of the function must be one that `allowed` lists, and it gets the guards listed there.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import compiler, compiler_machinery, ir, lowering, typed_passes, types, untyped_passes
from numba.core.analysis import compute_cfg_from_blocks

from mdpkit.compiler.backend.analysis import SUMMARY, Analysis
from mdpkit.compiler.backend.extensions import numpy_mean, numpy_sum
from mdpkit.compiler.backend.guards import Site
from mdpkit.compiler.backend.localise import Localise
from mdpkit.compiler.backend.operations import Writer, operation_in
from mdpkit.compiler.backend.unbound import GuardUnbound

# Whole powers up to this are multiplied out, which is faster than pow() and differs from it in the last bit at most.
_MOST_MULTIPLIED = 3

_SUMS = {np.sum: numpy_sum, ".sum()": numpy_sum, np.mean: numpy_mean, ".mean()": numpy_mean}


class _InliningLower(lowering.Lower):  # type: ignore[misc]
    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.function.attributes.add("alwaysinline")  # `forceinline` misses the body of a generator


class _CheckedLower(_InliningLower):
    def init(self) -> None:
        super().init()
        self._analysis = Analysis(self.func_ir, self.fndesc)
        self.metadata[SUMMARY] = self._analysis.summary

    def lower_inst(self, inst: Any) -> None:
        self._statement = inst
        if not (isinstance(inst, ir.Assign) and isinstance(inst.value, ir.Expr)):
            self._guard(inst, None)
        super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        result = (
            self._operation(resty, expr)
            or self._float_power(resty)
            or self._float_sum(resty, expr)
            or super().lower_expr(resty, expr)
        )
        self._guard(expr, result)
        return result

    def leaves_a_loop_early(self) -> bool:
        return any(len(loop.exits) > 1 for loop in compute_cfg_from_blocks(self.blocks).loops().values())

    def _guard(self, node: Any, result: Any) -> None:
        if id(self._statement) in self._analysis.steps:
            step, rule = self._analysis.steps[id(self._statement)]
            for guard in rule.guards:
                guard(Site(self, step, node, self._analysis.summary, result))

    def _operation(self, kind: Any, node: Any) -> Any:
        """One of mdpkit's own, or None."""
        if isinstance(kind, types.BoundFunction) or not (found := operation_in(node, self.fndesc.typemap)):
            return None
        operation, variables = found
        writer, values = Writer(self.context, self.builder, self.loc), []
        starred = len(variables) - len(node.kws) - 1 if node.op == "call" and node.vararg else None
        for i, variable in enumerate(variables):
            own = self.typeof(variable.name)
            own = own.this if isinstance(own, types.BoundFunction) else own
            value = self.context.cast(self.builder, self.loadvar(variable.name), own, types.unliteral(own))
            values += writer.members(value, own) if i == starred else [value]
        result = operation.generate(writer, *values)
        if not operation.is_new:
            self.incref(operation.result, result)
        return writer.cast(result, operation.result, kind)

    def _float_sum(self, kind: Any, node: Any) -> Any:
        """A sum or a mean in NumPy's order, or None. Numba adds from left to right, which rounds differently."""
        step, _ = self._analysis.steps.get(id(self._statement), (None, None))
        if step is None or step.key not in _SUMS or getattr(kind, "dtype", kind) != types.float64:
            return None
        site, values = Site(self, step, node, self._analysis.summary, None), step.operands[0]
        if len(step.operands) > 1 or getattr(values.kind, "ndim", 0) != 1:
            site.refuse("a sum or a mean of floats is compiled only for a whole array of one dimension")
        return self.context.compile_internal(self.builder, _SUMS[step.key], kind(values.kind), [site.load(values)])

    def _float_power(self, kind: Any) -> Any:
        """A power by pow(), as in Python, or None. Numba multiplies for any whole exponent, which adds up errors."""
        step, _ = self._analysis.steps.get(id(self._statement), (None, None))
        if step is None or step.key not in (operator.pow, pow, math.pow) or kind != types.float64:
            return None
        names = [operand.variable.name for operand in step.operands]
        if getattr(self.typeof(names[1]), "literal_value", None) in range(_MOST_MULTIPLIED + 1):
            return None
        operands = [self.context.cast(self.builder, self.loadvar(name), self.typeof(name), kind) for name in names]
        return self.context.get_function(operator.pow, kind(kind, kind))(self.builder, operands)


def _compiler(lower: type, changes: dict[type, list[type]]) -> type:
    """Numba's own, with another lowering, and with each pass in `changes` replaced by those listed for it."""
    members = {"_name": f"mdpkit{lower.__name__}", "lowering_class": lower}
    lowering_pass = compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)(
        type("Lowering", (typed_passes.NativeLowering,), members)
    )
    changes = changes | {typed_passes.NativeLowering: [lowering_pass]}

    class Compiler(compiler.Compiler):  # type: ignore[misc]
        def define_pipelines(self) -> Any:
            (pipeline,) = super().define_pipelines()
            pipeline.passes = [(new, note) for old, note in pipeline.passes for new in changes.get(old, [old])]
            return [pipeline]

    return Compiler


_UNCHECKED = _compiler(_InliningLower, {})
_CHECKED = _compiler(
    _CheckedLower,
    {
        untyped_passes.InlineClosureLikes: [untyped_passes.InlineClosureLikes, Localise, GuardUnbound],
        # These two would fold isinstance() away, and fuse operations on arrays, before either could be checked.
        untyped_passes.LiteralPropagationSubPipelinePass: [],
        typed_passes.NopythonRewrites: [],
    },
)


def compile_inlined(function: Callable[..., Any], *, checked: bool) -> Any:
    """For compiled callers only."""
    return numba.njit(
        function,
        pipeline_class=_CHECKED if checked else _UNCHECKED,
        boundscheck=checked,
        error_model="python" if checked else "numpy",
        fastmath=False,
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=True,
    )
