"""Rewrite a function's source without the constructs that Numba lacks, and without needless lists on the heap."""

import ast
import copy
import inspect
import itertools
import math
import types
from typing import Any

from mdpkit.compiler.backend import iterators, sequences
from mdpkit.compiler.backend.ownership import COMPREHENSIONS, Ownership
from mdpkit.compiler.backend.source import as_def, compiled, definition_of, expression, statements

HELPERS: dict[str, Any] = {
    f"_mdpkit_{helper.__name__}": helper
    for helper in (
        *(
            sequences.stacked,
            sequences.filled,
            sequences.extended,
            sequences.with_item,
            sequences.without,
            sequences.no_array,
            iterators.product_of,
        ),
        *(tuple, list, len, ValueError),
    )
}

# Each is a function's body: what comes before the loop, within it, and after it. `$` begins a name of our own.
_FOLDS = {
    sum: ("$total = START", "$total = $total + ITEM", "return $total"),
    math.prod: ("$total = 1", "$total = $total * ITEM", "return $total"),
    any: ("pass", "if ITEM: return True", "return False"),
    all: ("pass", "if not ITEM: return False", "return True"),
    list: ("$row = $stacked(())", "$row = $extended($row, (ITEM,))", "return $filled($row)"),
}
_EXTREME = """
$item = ITEM
$score = SCORE
if not $len($best) or $score {} $record[0]:
    $best = $stacked(($item,))
    $record = $stacked(($score,))
"""


def rewritten(
    code: types.CodeType, scope: dict[str, Any], place: types.CodeType, *, yielding: bool, always: bool
) -> types.CodeType:
    """The code unchanged if its source is not at hand. A `yielding` function gives items that mdpkit loops over.

    It becomes a generator if it has to, or `always`.

    Its lines are numbered as those of `place`, which is the same code, perhaps written elsewhere.
    """
    function = definition_of(code)
    if function is not None and not _assigns_from_comprehension(function):
        if yielding and not code.co_flags & inspect.CO_GENERATOR and (always or _returns_unlike_types(function)):
            ending = statements("raise _mdpkit_ValueError", function.body[-1])
            function.body = [*map(_Yielder().visit, function.body), *ending]
            function.body = [part for each in function.body for part in (each if isinstance(each, list) else [each])]
        _Rewriter(function, scope).rewrite(function)
        code = compiled(ast.increment_lineno(function, place.co_firstlineno - code.co_firstlineno), place) or code
    return code


def _assigns_from_comprehension(function: ast.FunctionDef) -> bool:
    """Whether := sets a variable that is used outside its comprehension, which may become a function of its own."""
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
    for items in (node for node in ast.walk(function) if isinstance(node, COMPREHENSIONS)):
        inside = set(ast.walk(items))
        assigned = {node.target.id for node in inside if isinstance(node, ast.NamedExpr)}
        if any(name.id in assigned and name not in inside for name in names):
            return True
    return False


def _returns_unlike_types(function: ast.FunctionDef) -> bool:
    """Compiled code needs one type for all returns, which [], (0, 1) and range(n) lack. Yielded, only the items do."""
    values = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    return len(values) > 1 or not all(map(_is_one_thing, values))


def _is_one_thing(value: ast.expr | None) -> bool:
    """Such as a range, or a slice of an array, which is then handed on whole and can be read at any position."""
    is_slice = isinstance(value, ast.Subscript) and isinstance(value.slice, ast.Slice)
    return is_slice or isinstance(value, ast.Call | ast.Name | ast.Attribute)


class _Yielder(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        if node.value is None:
            return statements("raise _mdpkit_ValueError", node)
        return statements("yield from ITEMS\nreturn", node, ITEMS=node.value)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        return node


class _Rewriter(ast.NodeTransformer):
    """A loop within an expression becomes a local function, defined before its statement. Numba inlines those."""

    def __init__(self, function: ast.FunctionDef, scope: dict[str, Any]) -> None:
        nodes = list(ast.walk(function))
        local = {x.id for x in nodes if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)}
        local |= {x.arg for x in nodes if isinstance(x, ast.arg)} | {
            x.name for x in nodes[1:] if isinstance(x, ast.FunctionDef)
        }
        self._scope = {name: value for name, value in scope.items() if name not in local}
        self._unread = local - {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}
        self._lists = Ownership(function, self._meaning)
        empty = [x for x in nodes if isinstance(x, ast.Assign) and isinstance(x.value, ast.List) and not x.value.elts]
        self._begin_empty = self._lists.names & {getattr(x.targets[0], "id", "") for x in empty}
        self._numbers = itertools.count()
        self._before: list[ast.stmt] = []

    def rewrite(self, function: ast.FunctionDef) -> None:
        function.body = self._block(function.body)

    def _meaning(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute) and isinstance(owner := self._meaning(node.value), types.ModuleType):
            return getattr(owner, node.attr, None)
        found = self._scope.get(node.id, HELPERS.get(node.id)) if isinstance(node, ast.Name) else None
        return found if callable(found) or isinstance(found, types.ModuleType) else None

    def _named(self, text: str, number: int | None = None) -> str:
        """With each `$` filled in: a helper, or a variable that no other template has."""
        suffix = next(self._numbers) if number is None else number
        for name in HELPERS:
            text = text.replace(f"${name.removeprefix('_mdpkit_')}(", f"{name}(")
        return text.replace("$", f"_mdpkit{suffix}_")

    def _expression(self, text: str, place: ast.AST, **holes: ast.expr) -> ast.expr:
        return expression(self._named(text), place, **holes)

    # Statements

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        outer, block = self._before, []
        for statement in body:
            if (simpler := self._simpler(statement)) is not None:
                block += self._block(simpler)
                continue
            self._before = before = list[ast.stmt]()
            for name, value in ast.iter_fields(statement):
                if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
                    setattr(statement, name, self._block(value))
                elif isinstance(value, list):
                    setattr(statement, name, [self.visit(x) if isinstance(x, ast.AST) else x for x in value])
                elif isinstance(value, ast.AST):
                    setattr(statement, name, self.visit(value))
            block += [*before, statement]
        self._before = outer
        return block

    def _simpler(self, node: ast.stmt) -> list[ast.stmt] | None:
        """Statements that do the same, or None."""
        owned = self._lists.names
        match node:
            case ast.Expr(ast.YieldFrom(items)):
                return self._yields(items)
            case ast.For(target, items, body, []) if isinstance(items, ast.GeneratorExp) and not _breaks(body):
                return self._loops(items, lambda item: [ast.copy_location(ast.Assign([target], item), node), *body])
            case ast.For(_, ast.List(items)) if items and not _starred(items):
                node.iter = ast.copy_location(ast.Tuple(items, ast.Load()), node.iter)
                return [node]
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], value) if _starred(targets):
                return self._unpacked(targets, value)
            case ast.Assign([ast.Name(name)], value) if name in owned and not hasattr(node, "done"):
                self._before = before = list[ast.stmt]()
                node.value = self._expression("$stacked(ITEMS)", node, ITEMS=self._stack(value))
                node.done = True  # type: ignore[attr-defined]
                return [*before, node]
            case ast.Assign([ast.Subscript(ast.Name(name), index)], value) if name in owned:
                text = f"$item = ITEM\n$at = INDEX\n{name} = $with_item({name}, $at, $item)"
                return self._changing(text, node, ITEM=value, INDEX=index)
            case ast.AugAssign(ast.Subscript(ast.Name(name), index), operation, value) if name in owned:
                text = f"$at = INDEX\n$item = {name}[$at]\n$item += ITEM\n{name} = $with_item({name}, $at, $item)"
                steps = self._changing(text, node, ITEM=value, INDEX=index)
                steps[2].op = operation  # type: ignore[attr-defined]
                return steps
            case ast.AugAssign(ast.Name(name), _, items) | ast.Expr(
                ast.Call(ast.Attribute(ast.Name(name), "extend"), [items])
            ) if name in owned:
                if isinstance(node, ast.AugAssign) and not isinstance(items, ast.List | COMPREHENSIONS):
                    items = self._expression("$no_array(ITEMS)", node, ITEMS=items)
                items = self._expression("$tuple(ITEMS)", node, ITEMS=items)
                return self._changing(f"{name} = $extended({name}, ITEMS)", node, ITEMS=items)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item])) if name in owned:
                return self._changing(f"{name} = $extended({name}, (ITEM,))", node, ITEM=item)
        return None

    def _unpacked(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        """first, *rest = value"""
        star, number = [isinstance(each, ast.Starred) for each in targets].index(True), next(self._numbers)
        after = len(targets) - star - 1
        text = f"$all = $tuple(ITEMS)\nif $len($all) < {len(targets) - 1}: raise _mdpkit_ValueError"
        steps = statements(self._named(text, number), value, ITEMS=value)
        for i, target in enumerate(targets):
            if isinstance(target, ast.Starred):
                if getattr(target.value, "id", None) in self._unread:
                    continue
                text, target = f"TARGET = $list($all[{star}:{-after or ''}])", target.value
            else:
                text = f"TARGET = $all[{i if i < star else i - len(targets)}]"
            steps += statements(self._named(text, number), value, TARGET=target)
        return steps

    def _changing(self, text: str, place: ast.AST, **holes: ast.expr) -> list[ast.stmt]:
        steps = statements(self._named(text), place, **holes)
        for step in steps:
            step.done = True  # type: ignore[attr-defined]
        return steps

    def _yields(self, items: ast.expr) -> list[ast.stmt]:
        def yielded(item: ast.expr) -> list[ast.stmt]:
            return statements("yield ITEM", item, ITEM=item)

        match items := _as_choice(items):
            case ast.IfExp(test, first, second):
                return statements("if TEST:\n yield from A\nelse:\n yield from B", items, TEST=test, A=first, B=second)
            case ast.List(members) | ast.Tuple(members) if not _starred(members):
                return [step for member in members for step in yielded(member)] or statements("pass", items)
            case ast.ListComp() | ast.GeneratorExp():
                return self._loops(items, yielded)
            case ast.BinOp(left, ast.Add(), right) if self._lists.is_new_list(left) and self._lists.is_new_list(right):
                return self._yields(left) + self._yields(right)
            case ast.Call(function, [inner], []) if self._meaning(function) in (list, tuple):
                if not isinstance(inner, ast.Name | ast.Starred) or getattr(inner, "id", "") not in self._lists.names:
                    return self._yields(inner) if isinstance(inner, ast.Call | COMPREHENSIONS) else self._each(items)
        return self._each(items)

    def _each(self, items: ast.expr) -> list[ast.stmt]:
        return statements(self._named("for $item in ITEMS: yield $item"), items, ITEMS=items)

    def _loops(self, items: ast.expr, use: Any) -> list[ast.stmt]:
        """Nested loops, with variables of their own, that hand each item to `use`."""
        if not isinstance(items, COMPREHENSIONS):
            items = self._expression("($item for $item in ITEMS)", items, ITEMS=items)
        assert isinstance(items, COMPREHENSIONS)
        prefix, first = self._named("$"), items.generators[0].iter
        own = {x.id for each in items.generators for x in ast.walk(each.target) if isinstance(x, ast.Name)}
        outside = set(ast.walk(first))
        for node in ast.walk(items):
            if node not in outside and isinstance(node, ast.Name) and node.id in own:
                node.id = prefix + node.id
            elif node not in outside and isinstance(node, ast.arg) and node.arg in own:
                node.arg = prefix + node.arg
        body: list[ast.stmt] = use(items.elt)
        for each in reversed(items.generators):
            for test in reversed(each.ifs):
                body = statements("if TEST: BODY", test, TEST=test, BODY=body)
            body = statements("for TARGET in ITEMS: BODY", each.iter, TARGET=each.target, ITEMS=each.iter, BODY=body)
        return body

    # Expressions

    def _define(self, function: ast.FunctionDef) -> ast.expr:
        function.body = self._block(function.body)
        self._before.append(function)
        return expression(function.name, function)

    def _fold(self, items: ast.expr, fold: tuple[str, str, str], **holes: ast.expr) -> ast.expr:
        number = next(self._numbers)
        before, within, after = (self._named(text, number) for text in fold)
        loops = self._loops(items, lambda item: statements(within, item, ITEM=item, **holes))
        (function,) = statements(self._named("def $fold(): pass", number), items)
        assert isinstance(function, ast.FunctionDef)
        function.body = [*statements(before, items, **holes), *loops, *statements(after, items, **holes)]
        return expression("FUNCTION()", items, FUNCTION=self._define(function))

    def _stack(self, node: ast.expr) -> ast.expr:
        """The same items, without the heap if it makes a list."""
        match node:
            case ast.List(members):
                return self._expression("$stacked(ITEMS)", node, ITEMS=ast.Tuple(members, ast.Load()))
            case ast.ListComp() | ast.GeneratorExp():
                return self._fold(node, _FOLDS[list])
            case ast.Call(function, [items], []) if self._meaning(function) is list:
                return self._expression("$stacked(ITEMS)", node, ITEMS=self._stack(items))
            case ast.Call(function) if self._meaning(function) in (zip, enumerate):
                return self._fold(node, _FOLDS[list])
            case ast.BinOp(left, ast.Add() | ast.Mult(), right):
                node.left, node.right = self._stack(left), self._stack(right)
                if isinstance(node.op, ast.Mult) and self._lists.is_new_list(right):
                    node.left, node.right = node.right, node.left
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.match_case:
        node.guard = node.guard and self.visit(node.guard)
        node.body = self._block(node.body)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = node.id in self._begin_empty and isinstance(node.ctx, ast.Load)
        return self._expression("$filled(ROW)", node, ROW=node) if is_read else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self.generic_visit(_as_choice(node))

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        return self._define(as_def(node, self._named("$lambda"))) if not node.args.defaults else node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        inner = [x for x in ast.walk(node) if x is not node and isinstance(x, COMPREHENSIONS | ast.Lambda | ast.Call)]
        if not any(not isinstance(x, ast.Call) or self._meaning(x.func) in (tuple, min, max, math.prod) for x in inner):
            return self.generic_visit(node)  # Numba has a quick way with np.array([... for ...])
        return self._fold(node, ("$items = []", "$items.append(ITEM)", "return $items"))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        meaning, keywords = self._meaning(node.func), {each.arg: each.value for each in node.keywords}
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), "pop"), index) if name in self._lists.names:
                number, at = next(self._numbers), self.visit(index[0]) if index else ast.Constant(-1)
                text = f"$at = INDEX\n$item = {name}[$at]\n{name} = $without({name}, $at)"
                self._before += statements(self._named(text, number), node, INDEX=at)
                return expression(self._named("$item", number), node)
            case ast.Call(_, [ast.Name(), *others]) if meaning in (sequences.extended, sequences.filled):
                node.args[1:] = map(self.visit, others)
                return node
            case ast.Call(_, [ast.Starred(pools)], []) if meaning is itertools.product:
                return self._expression("$product_of(POOLS)", node, POOLS=self.visit(self._stack(pools)))
            case ast.Call(_, given) if _starred(given):
                pass
            case ast.Call(_, given) if defaults := getattr(meaning, "_field_defaults", None):  # Numba would omit them
                missing = [name for name in meaning._fields[len(given) :] if name in defaults and name not in keywords]
                node.keywords += [ast.keyword(name, ast.Constant(defaults[name])) for name in missing]
            case ast.Call(_, [items], []) if meaning is tuple:
                node.args = [self._stack(items)]
            case ast.Call(_, pools) if meaning in (itertools.product, itertools.combinations):
                node.args = [self._stack(x) if isinstance(x, ast.List | ast.GeneratorExp) else x for x in pools]
            case ast.Call(_, [items, *start], []) if meaning in (sum, any, all) and isinstance(
                items, _lazy_in(meaning)
            ):
                return self._fold(items, _FOLDS[meaning], START=start[0] if start else ast.Constant(0))
            case ast.Call(_, [items], []) if meaning is math.prod:
                return self._fold(items, _FOLDS[meaning])
            case ast.Call(_, [items]) if meaning in (min, max) and keywords.keys() <= {"key", "default"}:
                if keywords or isinstance(items, COMPREHENSIONS):
                    return self._extreme(items, "<" if meaning is min else ">", keywords)
            case ast.Call(_, [ast.GeneratorExp(item, generators)]) if meaning in (list, sorted):
                node.args = [ast.copy_location(ast.ListComp(item, generators), node)]
        return self.generic_visit(node)

    def _extreme(self, items: ast.expr, relation: str, keywords: dict[Any, ast.expr]) -> ast.expr:
        holes = {name.upper(): copy.deepcopy(value) for name, value in keywords.items()}
        within = _EXTREME.format(relation).replace("SCORE", "KEY($item)" if "key" in keywords else "$item")
        before, after = "$best = $record = $stacked(())", "return $best[0]"
        if "default" in keywords:
            before, after = f"{before}\n$default = DEFAULT", f"{after} if $len($best) else $default"
        return self._fold(items, (before, within, after), **holes)


def _lazy_in(fold: Any) -> Any:
    """What need not be listed first. `any` and `all` stop early, and would miss an error further on in a list."""
    return COMPREHENSIONS if fold is sum else ast.GeneratorExp


def _as_choice(node: ast.expr) -> ast.expr:
    """{key: value, ...}[name] as a chain of conditions, if nothing in it can raise."""
    if not (isinstance(node, ast.Subscript) and isinstance(table := node.value, ast.Dict) and table.keys):
        return node
    keys = [key for key in table.keys if isinstance(key, ast.Constant)]
    simple = ast.Dict | ast.List | ast.Tuple | ast.Constant | ast.Name | ast.Load | ast.UnaryOp | ast.USub
    if len({key.value for key in keys}) < len(table.keys) or not all(isinstance(x, simple) for x in ast.walk(table)):
        return node
    if any(isinstance(x, ast.NamedExpr) or getattr(x, "attr", "") == "pop" for x in ast.walk(node.slice)):
        return node  # each condition works out the key anew
    chain = table.values[-1]
    for i in reversed(range(max(len(keys) - 1, 1))):
        holes = {"KEYS": ast.Tuple([*keys], ast.Load()), "KEY": node.slice, "THIS": table.values[i]}
        chain = expression(f"THIS if KEYS.index(KEY) == {i} else OTHER", node, OTHER=chain, **copy.deepcopy(holes))
    return chain


def _starred(items: list[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def _breaks(body: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Break) for statement in body for node in ast.walk(statement))
