"""Turn a function that returns its items into one that yields them.

Compiled code needs one type for all of a function's returns, which [], (0, 1) and range(n) do not have. Yielded one by
one, only the items need to be alike.
"""

import ast
import inspect
import linecache
import types
from collections.abc import Iterator


def as_generator(code: types.CodeType) -> types.CodeType:
    """The code unchanged if there is no need, or if its source is not at hand exactly as it was compiled."""
    if code.co_flags & inspect.CO_GENERATOR:
        return code
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in _twins(tree, code):
            return code
    except SyntaxError:
        return code
    nodes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno
    ]
    if len(nodes) != 1 or not _needs_it(nodes[0]):
        return code
    node = nodes[0]
    node.body = [*map(_Yielder().visit, node.body), *_at(node.body[-1], "raise ValueError('no return')")]
    node.body = [part for each in node.body for part in (each if isinstance(each, list) else [each])]
    changed = list(_twins(ast.fix_missing_locations(tree), code))
    usable = (
        len(changed) == 1 and changed[0].co_flags & inspect.CO_GENERATOR and changed[0].co_freevars == code.co_freevars
    )
    return changed[0] if usable else code


class _Yielder(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        if node.value is None:
            return _at(node, "raise ValueError('no items')")
        return [*self._yields(node.value), *_at(node, "return")]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        return node

    def _yields(self, items: ast.expr) -> list[ast.stmt]:
        if isinstance(items, ast.IfExp):
            branches = (self._yields(branch) or [ast.Pass()] for branch in (items.body, items.orelse))
            return [ast.copy_location(ast.If(items.test, *branches), items)]
        if isinstance(items, ast.List | ast.Tuple) and not any(isinstance(item, ast.Starred) for item in items.elts):
            return [ast.copy_location(ast.Expr(ast.Yield(item)), item) for item in items.elts]
        (loop,) = _at(items, "for _mdpkit_item in (): yield _mdpkit_item")
        assert isinstance(loop, ast.For)
        loop.iter = items
        return [loop]


def _needs_it(function: ast.FunctionDef) -> bool:
    values = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    return len(values) > 1 or any(isinstance(value, ast.IfExp | ast.List | ast.Tuple) for value in values)


def _at(place: ast.stmt | ast.expr, source: str) -> list[ast.stmt]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree.body


def _first_line(node: ast.FunctionDef) -> int:
    return (node.decorator_list[0] if node.decorator_list else node).lineno


def _twins(tree: ast.Module, code: types.CodeType) -> Iterator[types.CodeType]:
    """What the tree compiles to in the place of `code`. Nothing is run."""
    waiting = [compile(tree, code.co_filename, "exec", dont_inherit=True)]
    while waiting:
        found = waiting.pop()
        waiting += [constant for constant in found.co_consts if isinstance(constant, types.CodeType)]
        if (found.co_name, found.co_firstlineno) == (code.co_name, code.co_firstlineno):
            yield found
