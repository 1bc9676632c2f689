"""Find the lists that can be held by value: those that end up in a tuple, and that no other name ever refers to."""

import ast
import itertools
import math
from collections.abc import Callable
from typing import Any

COMPREHENSIONS = ast.ListComp | ast.GeneratorExp

_READ_AT_ONCE = (
    tuple,
    list,
    len,
    sum,
    min,
    max,
    any,
    all,
    sorted,
    math.prod,
    itertools.product,
    itertools.combinations,
)
_READ_IN_A_LOOP = (enumerate, zip, reversed)


class Ownership:
    """`meaning` gives the library's object that an expression names, or None."""

    def __init__(self, function: ast.FunctionDef, meaning: Callable[[ast.expr], Any]) -> None:
        self._function, self._meaning = function, meaning
        self._parent = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        self._uses: dict[str, list[ast.Name]] = {}
        for node in ast.walk(function):
            if isinstance(node, ast.Name):
                self._uses.setdefault(node.id, []).append(node)
        parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        self.names = self._towards_tuples() - parameters
        while shared := {name for name in self.names if not self._is_owned(name)}:
            self.names -= shared

    def is_new_list(self, node: ast.expr) -> bool:
        match node:
            case ast.List() | ast.ListComp():
                return True
            case ast.Call(ast.Attribute(ast.Name(name), "copy"), []) | ast.Subscript(ast.Name(name), ast.Slice()):
                return name in self.names
            case ast.Call(function):
                return self._meaning(function) in (list, sorted)
            case ast.BinOp(left, ast.Add() | ast.Mult(), right):
                return any(self.is_new_list(x) or getattr(x, "id", "") in self.names for x in (left, right))
        return False

    def _towards_tuples(self) -> set[str]:
        calls = [x for x in ast.walk(self._function) if isinstance(x, ast.Call) and self._meaning(x.func) is tuple]
        waiting, found = [argument for call in calls for argument in call.args], set()
        while waiting:
            match waiting.pop():
                case ast.Name(name) if name not in found:
                    found.add(name)
                    parents = map(self._parent.__getitem__, self._uses[name])
                    waiting += [parent.value for parent in parents if isinstance(parent, ast.Assign)]
                case ast.BinOp(left, _, right):
                    waiting += [left, right]
                case ast.Subscript(value, ast.Slice()) | ast.Call(ast.Attribute(value, "copy")) | ast.Call(_, [value]):
                    waiting.append(value)
                case ast.ListComp(_, [first, *_]) | ast.GeneratorExp(_, [first, *_]):
                    waiting.append(first.iter)
        return found

    def _is_owned(self, name: str) -> bool:
        uses = self._uses[name]
        return any(isinstance(use.ctx, ast.Store) for use in uses) and all(map(self._is_private, uses))

    def _is_private(self, use: ast.Name) -> bool:
        parent = self._parent[use]
        above = self._ancestors(use)
        if any(isinstance(node, ast.Lambda | ast.FunctionDef) for node in above[:-1]):
            return False
        if not isinstance(use.ctx, ast.Load):
            if isinstance(parent, ast.Assign):
                return len(parent.targets) == 1 and self.is_new_list(parent.value)
            return isinstance(parent, ast.AugAssign) and isinstance(parent.op, ast.Add)
        if self._is_change(use):
            statement = next(node for node in above if isinstance(node, ast.stmt))
            return not any(isinstance(node, COMPREHENSIONS) for node in above) and self._can_change(use, statement)
        return self._is_only_read(use, use.id)

    def _is_change(self, use: ast.Name) -> bool:
        match self._parent[use]:
            case ast.Subscript(value, _, context):
                return value is use and not isinstance(context, ast.Load)
            case ast.Attribute(_, name):
                return name not in ("copy", "count", "index")
        return isinstance(self._parent[use], ast.AugAssign) and isinstance(use.ctx, ast.Store)

    def _can_change(self, use: ast.Name, statement: ast.stmt) -> bool:
        parent = self._parent[use]
        above = self._parent[parent]
        if isinstance(parent, ast.Subscript):
            is_whole_target = above is statement and len(getattr(statement, "targets", [parent])) == 1
            simple = isinstance(statement, ast.Assign | ast.AugAssign) and not isinstance(parent.slice, ast.Slice)
            return is_whole_target and simple
        if not (isinstance(parent, ast.Attribute) and isinstance(above, ast.Call) and above.func is parent):
            return False
        if parent.attr == "pop":  # it is moved before its statement, so it must be sure to run, and be the only use
            is_sure = not any(isinstance(node, ast.IfExp | ast.BoolOp | ast.Compare) for node in self._ancestors(use))
            is_alone = sum(getattr(node, "id", "") == use.id for node in ast.walk(statement)) == 1
            return is_sure and is_alone and isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
        return (
            parent.attr in ("append", "extend") and len(above.args) == 1 and isinstance(self._parent[above], ast.Expr)
        )

    def _is_only_read(self, node: ast.expr, name: str, *, lazily: bool = False) -> bool:
        match parent := self._parent[node]:
            case ast.For():
                changes = [use for use in self._uses[name] if self._is_change(use)]
                return not any(parent in self._ancestors(use) for use in changes)
            case ast.comprehension():
                whole = self._parent[parent]
                return isinstance(whole, ast.ListComp) or self._is_only_read(whole, name, lazily=True)  # type: ignore[arg-type]
            case ast.Call(function):
                if (meaning := self._meaning(function)) in _READ_IN_A_LOOP:
                    return self._is_only_read(parent, name, lazily=True)
                is_result = meaning in (min, max) and len(parent.args) > 1
                return meaning in _READ_AT_ONCE and not is_result
            case (
                ast.Subscript() | ast.Attribute() | ast.BinOp() | ast.Starred() | ast.If() | ast.While() | ast.UnaryOp()
            ):
                return not lazily
            case ast.Compare(_, relations):
                return not any(isinstance(relation, ast.Is | ast.IsNot) for relation in relations)
        return isinstance(parent, ast.IfExp) and parent.test is node

    def _ancestors(self, node: ast.AST) -> list[ast.AST]:
        return [] if node is self._function else [self._parent[node], *self._ancestors(self._parent[node])]
