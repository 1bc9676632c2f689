"""Read a typed function as steps, find the traits of its values, and refuse any step that `allowed` does not list."""

import operator
from collections import defaultdict
from typing import Any

import numpy as np
from numba.core import ir, types, utils

from mdpkit.compiler.backend import kinds, traits
from mdpkit.compiler.backend.allowed import Rule, hidden_in_result, rule_for
from mdpkit.compiler.backend.operations import operation_in, refuse
from mdpkit.compiler.backend.traits import ARRAY, FIXED_LIST, LIST, Step, Summary, Traits, Value

SUMMARY = "mdpkit_summary"
"""The key of a function's `Summary` in Numba's metadata."""

_CONTROL_FLOW = ir.Jump | ir.Branch | ir.Del | ir.Return | ir.StaticRaise | ir.DynamicRaise | ir.PopBlock
_SOURCES = ir.Const | ir.Global | ir.FreeVar | ir.Arg
_FOR_DATACLASSES = {
    "field",
    "assign",
    "return",
    "operation",
    "helper",
    "build_tuple",
    "build_list",
    operator.is_,
    operator.is_not,
}
_WORDS = {
    "build_list": "a list",
    "build_map": "a dict",
    "build_set": "a set",
    "getiter": "a loop",
    "getitem": "indexing",
    "static_getitem": "indexing",
    "setitem": "assigning to an item",
}


class Analysis:
    def __init__(self, function: Any, description: Any) -> None:
        """Takes the function in Numba's intermediate form, and Numba's description of its types."""
        self._types, self._signatures = description.typemap, description.calltypes
        self._result = description.restype
        self._hidden: defaultdict[str, Traits] = defaultdict(frozenset)
        self._definitions = defaultdict(list)
        self.summary = Summary(set(), set())
        self.steps: dict[int, tuple[Step, Rule]] = {}
        """By the id of their statement."""
        statements = [each for _, block in sorted(function.blocks.items()) for each in block.body]
        for statement in statements:
            if isinstance(statement, ir.Assign):
                self._definitions[statement.target.name].append(statement.value)
        before = None
        while before != self._hidden:  # traits only grow, so this ends
            before = self._hidden.copy()
            for statement in statements:
                self._visit(statement)

    def _visit(self, statement: Any) -> None:
        if isinstance(statement, ir.SetItem | ir.StaticSetItem):
            index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
            self._allow(statement, self._step("setitem", [statement.target, index, statement.value], types.none))
        elif isinstance(statement, ir.Assign):
            name = statement.target.name
            if (hidden := self._of_source(statement.value, self._types[name])) is None:
                hidden = self._allow(statement, self._read(statement.value, self._types[name]))
            self._hidden[name] |= traits.possible(hidden, self._types[name])
        elif not isinstance(statement, _CONTROL_FLOW):
            refuse(f"the statement {type(statement).__name__.lower()} is not compiled", statement.loc)

    def _of_source(self, node: Any, kind: Any) -> Traits | None:
        """The hidden traits of a value that comes from outside the function; None for any other."""
        if isinstance(node, ir.Arg):
            return frozenset() if isinstance(kind, kinds.Record) else traits.of_argument(kind) | {node.index}
        if isinstance(node, _SOURCES):
            return traits.of_constant(node.value)
        operation = getattr(node, "op", None)
        if operation == "getattr" and isinstance(owner := self._types[node.value.name], types.Module):
            return traits.of_constant(getattr(owner.pymod, node.attr))
        return frozenset() if operation in ("null", "undef") else None

    def _allow(self, statement: Any, step: Step) -> Traits:
        """The hidden traits of the step's result."""
        rule = rule_for(step)
        if step.operands and kinds.dataclass_of(step.operands[0].kind) and step.key not in _FOR_DATACLASSES:
            rule = None  # it is held as a tuple, but it is none
        if rule is None or len(step.operands) > rule.most:
            operands = " and ".join(operand.outer for operand in step.operands)
            refuse(f"{_name(step.key)} is not compiled" + (f" for {operands}" if operands else ""), statement.loc)
        if rule.takes is not None:
            unknown = traits.shown(step.result) - traits.KNOWN
            others = [trait for trait in step.traits - rule.takes - {traits.NUMPY} | unknown if isinstance(trait, str)]
            if others:
                refuse(f"{_name(step.key)} is not compiled for {min(others)}", statement.loc)
        self.steps[id(statement)] = step, rule
        hidden = hidden_in_result(step, rule)
        if step.key == "return":
            self.summary.returned.update(hidden)
        return hidden

    def _read(self, node: Any, result: Any) -> Step:
        if isinstance(node, ir.Var):
            return self._step("assign", [node], result)
        if isinstance(node, ir.Yield):
            return self._step("return", [node.value], self._result.yield_type)
        if not isinstance(result, types.BoundFunction) and (found := operation_in(node, self._types)):
            return self._own(node, *found, result)
        match node.op:
            case "cast":
                return self._step("return", [node.value], result)
            case "binop":
                return self._step(node.fn, [node.lhs, node.rhs], result)
            case "inplace_binop":
                changes = self._value(node.lhs).outer in (ARRAY, LIST, FIXED_LIST)
                return self._step(node.fn if changes else node.immutable_fn, [node.lhs, node.rhs], result)
            case "unary":
                return self._step(node.fn, [node.value], result)
            case "getitem":
                return self._step(node.op, [node.value, node.index], result)
            case "static_getitem":
                return self._step(node.op, [node.value, node.index_var], result)
            case "getattr":
                is_field = node.attr in getattr(self._types[node.value.name], "fields", ())
                is_method = isinstance(result, types.BoundFunction)  # its call is what must be allowed
                return self._step("field" if is_field or is_method else f".{node.attr}", [node.value], result)
            case "call":
                return self._read_call(node, result)
        return self._step(node.op, node.list_vars(), result)

    def _own(self, node: Any, operation: Any, variables: list[Any], result: Any) -> Step:
        if not operation.callee:
            return self._step("operation", variables, result)._replace(operation=operation)
        # The callable stands for the arguments that it brings itself.
        step = self._step("helper", [*variables[:1] * operation.bound, *variables[1:], variables[0]], result)
        positional = operation.bound and operation.bound + len(node.args)
        return step._replace(operation=operation, callee=operation.callee, positional=positional)

    def _read_call(self, call: Any, result: Any) -> Step:
        function = self._types[call.func.name]
        arguments = [*call.args, *dict(call.kws).values(), call.vararg]
        if isinstance(function, types.BoundFunction):
            name = getattr(self._definition(call.func), "attr", "method")
            step = self._step(f".{name}()", [call.func, *arguments], result)
            owner = self._signatures[call].recvr  # a list's type is settled only by what goes into it
            if isinstance(owner, types.List):
                step.operands[0] = step.operands[0]._replace(kind=owner)
            return step
        if isinstance(function, types.Dispatcher):
            refuse("a function that is defined inside another is handed on; define it outside", call.loc)
        if isinstance(function, types.NamedTupleClass):
            if len(self._signatures[call].return_type) != len(function.instance_class._fields):
                refuse("a named tuple is not given all its fields", call.loc)
            return self._step("build_tuple", arguments, result)
        if isinstance(function, types.ExceptionClass):
            return self._step("exception", arguments, result)
        if isinstance(function, types.NumberClass):
            return self._step(getattr(np, str(function.dtype), function), arguments, result)
        key = getattr(function, "typing_key", function)
        if getattr(key, "__module__", None) == "numba.core.unsafe.eh":
            refuse("try and with are not compiled", call.loc)
        display = self._definition(arguments[0]) if key is np.array and arguments[0].is_temp else None
        if getattr(display, "op", None) == "build_list":  # the items of np.array([...]) are known better than a list's
            arguments[:1] = display.items  # type: ignore[union-attr]
        return self._step(key, arguments, result)

    def _step(self, key: Any, variables: list[Any], result: Any) -> Step:
        return Step(key, [self._value(variable) for variable in variables if variable is not None], result)

    def _value(self, variable: Any) -> Value:
        kind = self._types[variable.name]
        kind = traits.bare(kind.this if isinstance(kind, types.BoundFunction | kinds.Method) else kind)
        outer, shown, hidden = traits.outer_trait(kind), traits.shown(kind), self._hidden[variable.name]
        inherited = hidden if isinstance(kind, types.BaseTuple) else hidden | shown & traits.HIDDEN
        return Value(variable, kind, outer, shown | hidden, inherited, self._definition(variable))

    def _definition(self, variable: Any) -> Any:
        definitions = self._definitions[variable.name]
        return definitions[0] if len(definitions) == 1 else None


def _name(key: Any) -> str:
    if isinstance(key, str):
        return _WORDS.get(key, key)
    symbol = "in" if key is operator.contains else utils.OPERATORS_TO_BUILTINS.get(key)
    return f"`{symbol}`" if symbol else f"{getattr(key, '__name__', key)}()"
