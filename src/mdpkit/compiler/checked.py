"""Compile users' functions so that they mean what they mean in Python, or fail.

Left alone, Numba lets integers wrap, truncates a float put in a list of ints, gives NaN for math.sqrt(-1), and reads
past the end of an array. Each such place either refuses to compile or raises when it goes wrong; the job then goes back
to plain Python, which has the last word.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils, compiler, compiler_machinery, errors, ir, lowering, typed_passes, types, untyped_passes
from numba.core.analysis import compute_cfg_from_blocks

from mdpkit.compiler import extensions
from mdpkit.compiler.primitives import owns_memory
from mdpkit.compiler.unbound import GuardUnbound

_OVERFLOWING = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}
_TO_INT = (int, round, math.floor, math.ceil, math.trunc)
_WHOLE_LIST = "arithmetic or a comparison on a whole list; use a tuple or an array"
_TOO_WIDE = "an integer goes beyond 64 bits, or has a negative power"


def _too_large_a_power(base: int, exponent: int) -> bool:
    return exponent < 0 or abs(float(base)) ** exponent >= 2.0**63


def _too_far_left(bits: int, places: int) -> bool:
    return not 0 <= places < 64 or (bits << places) >> places != bits


def _too_far_right(_: int, places: int) -> bool:
    return not 0 <= places < 64


def _outside(x: int, least: int, most: int) -> bool:
    return not least <= x <= most


def _no_int(x: float) -> bool:
    return not abs(x) < 2.0**63


def _not_finite(x: float) -> bool:
    return not abs(x) < math.inf


_UNSAFE = {operator.pow: _too_large_a_power, operator.lshift: _too_far_left, operator.rshift: _too_far_right}


class _InliningLower(lowering.Lower):  # type: ignore[misc]
    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.function.attributes.add("alwaysinline")  # `forceinline` misses the body of a generator


class _CheckedLower(_InliningLower):
    def lower_inst(self, inst: Any) -> None:
        if isinstance(inst, ir.SetItem | ir.StaticSetItem):
            container = self.typeof(inst.target.name)
            if isinstance(container, types.List | types.DictType):
                self._check_kept(inst.value, getattr(container, "value_type", None) or container.dtype)
        super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op == "arrayexpr" and any(map(extensions.was_list, self._kinds(*expr.list_vars()))):
            self._refuse(_WHOLE_LIST)
        if expr.op == "getiter" and isinstance(source := self.typeof(expr.value.name), types.Generator):
            loops = compute_cfg_from_blocks(self.blocks).loops().values()
            if owns_memory(source) and any(len(loop.exits) > 1 for loop in loops):
                self._refuse("leaving a generator early would leak the arrays that it holds")
        return super().lower_expr(resty, expr)

    def lower_call(self, resty: Any, expr: Any) -> Any:
        function, kinds = getattr(self.typeof(expr.func.name), "typing_key", None), self._kinds(*expr.args)
        if isinstance(getattr(self.typeof(expr.func.name), "this", None), types.List | types.Set):
            for argument, wanted in zip(expr.args, self.fndesc.calltypes[expr].args, strict=False):
                self._check_kept(argument, wanted)
        if function is round and len(kinds) + len(expr.kws) > 1:
            self._refuse("round(x, digits) gives other results when compiled")
        if function is pow and isinstance(resty, types.Integer):
            self._refuse("pow() of ints is not checked; write it with **")
        if any(function is each for each in _TO_INT) and kinds and isinstance(kinds[0], types.Float):
            self._raise_if(self._test(_no_int, types.float64, self._value(expr.args[0], types.float64)), _TOO_WIDE)
        result = super().lower_call(resty, expr)
        if getattr(function, "__module__", None) == "math" and resty == types.float64:
            self._raise_if(self._test(_not_finite, resty, result), "a function of math gives no finite number")
        return result

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        kinds, result_type = self._kinds(expr.lhs, expr.rhs), self.fndesc.calltypes[expr].return_type
        if any(map(extensions.was_list, kinds)) and not (
            op is operator.contains and kinds[0].ndim == 1 and kinds[1] in types.number_domain
        ):
            self._refuse(_WHOLE_LIST)
        if types.float32 in kinds or (types.uint64 in kinds and kinds[0] != kinds[1]):
            self._refuse("float32 and uint64 numbers follow other rules when compiled; use float64 and int64")
        whole = isinstance(result_type, types.Integer)
        if whole and (op in _OVERFLOWING or op in _UNSAFE):
            self._check_whole(expr, op, kinds)
        result = super().lower_binop(resty, expr, op)
        narrow = [kind for kind in kinds if isinstance(kind, types.Integer) and kind.bitwidth < 64]
        if whole and narrow:
            limits = (self.context.get_constant(types.int64, x) for x in (narrow[0].minval, narrow[0].maxval))
            value = self.context.cast(self.builder, result, resty, types.int64)
            self._raise_if(self._test(_outside, types.int64, value, *limits), f"a number goes beyond {narrow[0]}")
        if op is operator.pow and resty == types.float64:
            self._raise_if(self._test(_not_finite, resty, result), "a power gives no finite number")
        return result

    def _check_whole(self, expr: Any, op: Any, kinds: list[Any]) -> None:
        operands = [self._value(side, types.int64) for side in (expr.lhs, expr.rhs)]
        if op in _UNSAFE:
            self._raise_if(self._test(_UNSAFE[op], types.int64, *operands), _TOO_WIDE)
            return
        checked = getattr(self.builder, f"{_OVERFLOWING[op]}_with_overflow")(*operands)
        self._raise_if(self.builder.extract_value(checked, 1), _TOO_WIDE)
        if op is operator.add and kinds == [types.boolean] * 2 and self._reads_array(expr.list_vars(), set()):
            both = self.builder.trunc(self.builder.and_(*operands), cgutils.bool_t)
            self._raise_if(both, "NumPy adds two booleans as `or`; convert one with int()")

    def _reads_array(self, variables: list[Any], seen: set[str]) -> bool:
        for variable in (variable for variable in variables if variable.name not in seen):
            seen.add(variable.name)
            if isinstance(self.typeof(variable.name), types.Array):
                return True
            for source in self.func_ir._definitions[variable.name]:
                inputs = [source] if isinstance(source, ir.Var) else getattr(source, "list_vars", list)()
                if self._reads_array(inputs, seen):
                    return True
        return False

    def _check_kept(self, variable: Any, wanted: Any) -> None:
        if extensions.narrows(self._kinds(variable)[0], wanted):
            self._refuse("a float goes into a list that began with ints; begin it with floats, as in [0.0]")

    def _kinds(self, *variables: Any) -> list[Any]:
        return [types.unliteral(self.typeof(variable.name)) for variable in variables]

    def _value(self, variable: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), kind)

    def _test(self, test: Callable[..., bool], kind: Any, *values: Any) -> Any:
        return self.context.compile_internal(self.builder, test, types.boolean(*[kind] * len(values)), values)

    def _raise_if(self, wrong: Any, cause: str) -> None:
        with cgutils.if_unlikely(self.builder, wrong):
            self.return_exception(extensions.Unfaithful, (cause, self.loc.filename, self.loc.line), loc=self.loc)

    def _refuse(self, cause: str) -> None:
        raise errors.TypingError(f"{extensions.REFUSAL}{cause}", loc=self.loc)


def _compiler(lower: type, first_passes: list[Any]) -> type:
    members = {"_name": f"mdpkit{lower.__name__}", "lowering_class": lower}
    lowering_pass = compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)(
        type("Lowering", (typed_passes.NativeLowering,), members)
    )
    changes = {
        typed_passes.NativeLowering: [lowering_pass],
        untyped_passes.IRProcessing: [untyped_passes.IRProcessing, *first_passes],
    }

    class Compiler(compiler.Compiler):  # type: ignore[misc]
        def define_pipelines(self) -> Any:
            (pipeline,) = super().define_pipelines()
            pipeline.passes = [(new, note) for old, note in pipeline.passes for new in changes.get(old, [old])]
            return [pipeline]

    return Compiler


_COMPILERS = {True: _compiler(_CheckedLower, [GuardUnbound]), False: _compiler(_InliningLower, [])}


def compile_inlined(function: Callable[..., Any], *, checked: bool) -> Any:
    """For compiled callers only."""
    return numba.njit(
        function,
        pipeline_class=_COMPILERS[checked],
        boundscheck=checked,
        error_model="python" if checked else "numpy",
        fastmath=False,
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=True,
    )
