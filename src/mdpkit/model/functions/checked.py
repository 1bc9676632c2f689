"""Compile users' functions so that they mean what they mean in Python, or raise.

Numba would let integers wrap, make 2 ** -1 zero, and read past the end of an array.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from numba.core import cgutils, compiler, compiler_machinery, lowering, typed_passes, types
from numba.extending import overload

_OVERFLOWING = {operator.add: "sadd", operator.sub: "ssub", operator.mul: "smul"}


def _too_large_a_power(base: int, exponent: int) -> bool:
    return exponent < 0 or abs(float(base)) ** exponent >= 2.0**63


def _too_far_a_shift(bits: int, places: int) -> bool:
    return not 0 <= places < 64 or (bits << places) >> places != bits


def _too_far_right(_: int, places: int) -> bool:
    return not 0 <= places < 64


_UNSAFE = {operator.pow: _too_large_a_power, operator.lshift: _too_far_a_shift, operator.rshift: _too_far_right}


class _Lower(lowering.Lower):  # type: ignore[misc]
    def setup_function(self, fndesc: Any) -> None:
        super().setup_function(fndesc)
        self.function.attributes.add("alwaysinline")  # `forceinline` misses the body of a generator

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        signature = self.fndesc.calltypes[expr]
        risky = (op in _OVERFLOWING or op in _UNSAFE) and isinstance(signature.return_type, types.Integer)
        if risky and self.context.enable_boundscheck:
            operands = [
                self.context.cast(self.builder, self.loadvar(side.name), self.typeof(side.name), types.int64)
                for side in (expr.lhs, expr.rhs)
            ]
            if op in _OVERFLOWING:
                checked = getattr(self.builder, f"{_OVERFLOWING[op]}_with_overflow")(*operands)
                wrong = self.builder.extract_value(checked, 1)
            else:
                test = types.boolean(types.int64, types.int64)
                wrong = self.context.compile_internal(self.builder, _UNSAFE[op], test, operands)
            with cgutils.if_unlikely(self.builder, wrong):
                self.return_exception(OverflowError, ("beyond 64-bit integers",), loc=self.loc)
        return super().lower_binop(resty, expr, op)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "mdpkit_checked_lowering"
    lowering_class = _Lower


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [(_Lowering if p is typed_passes.NativeLowering else p, note) for p, note in pipeline.passes]
        return [pipeline]


@overload(float)
def _float_of_bool(x: Any) -> Any:
    """Common in payoffs, and missing from Numba."""

    def convert(x: Any) -> Any:
        return 1.0 if x else 0.0

    return convert if isinstance(x, types.Boolean) else None


def compile_inlined(function: Callable[..., Any], *, checked: bool) -> Any:
    """For compiled callers only."""
    return numba.njit(
        function,
        pipeline_class=_Compiler,
        boundscheck=checked,
        error_model="python" if checked else "numpy",
        fastmath=False,
        forceinline=True,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        _nrt=True,
    )
