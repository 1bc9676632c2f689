"""Find the source of a function's code. What is found counts only if it compiles to that very code."""

import ast
import copy
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Iterable

from mdpkit.compiler.shapes import essence_of


def definition_of(code: types.CodeType) -> ast.FunctionDef | None:
    """A lambda comes as a def."""
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    if not text and "-c" in sys.orig_argv[:-1]:
        text = sys.orig_argv[sys.orig_argv.index("-c") + 1]
    tree = _parsed(text)
    # Python calls a method of an imported name in its own way, but not in a notebook, which compiles piece by piece.
    imports = [node for node in _at_top_level(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = [(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names]
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if first == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
                found = (compiled(node, code, code.co_freevars, names) for names in (imported, ()))
                if essence_of(code) in map(essence_of, found):
                    return as_def(copy.deepcopy(node), "function")
    return None


def as_def(node: ast.FunctionDef | ast.Lambda, name: str) -> ast.FunctionDef:
    if isinstance(node, ast.FunctionDef):
        return node
    (function,) = statements(f"def {name}(): return BODY", node, BODY=node.body)
    assert isinstance(function, ast.FunctionDef)
    function.args = node.args
    return function


def compiled(
    node: ast.FunctionDef | ast.Lambda, like: types.CodeType, free: Iterable[str] = (), imported: Iterable[str] = ()
) -> types.CodeType | None:
    """The code of a definition within a function that has the `free` variables. Nothing is run."""
    header = "".join(f"import {name}\n" for name in imported if name != "*")
    module = ast.parse(f"{header}def outer({', '.join(free)}): pass")
    node = copy.copy(node)
    node.args = copy.copy(node.args)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    body: list[ast.stmt] = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
    if isinstance(node, ast.FunctionDef):
        node.decorator_list = []
        body = body if node.name in free else [ast.Global([node.name]), *body]
    module.body[-1].body = body  # type: ignore[attr-defined]
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None
    for _ in range(2):
        code = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)][-1]
    return code


def statements(text: str, place: ast.AST, **holes: ast.expr | list[ast.stmt]) -> list[ast.stmt]:
    """From a template, in which the names of `holes` stand for expressions or for statements."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            filling = holes.get(node.id, node)
            return filling if isinstance(filling, ast.expr) else node

        def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
            filling = holes.get(getattr(node.value, "id", ""))
            return filling if isinstance(filling, list) else self.generic_visit(node)

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return list(Filler().visit(tree).body)


def expression(text: str, place: ast.AST, **holes: ast.expr) -> ast.expr:
    (statement,) = statements(text, place, **holes)
    assert isinstance(statement, ast.Expr)
    return statement.value


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.parse("")


def _at_top_level(node: ast.AST) -> Iterable[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield child
            yield from _at_top_level(child)
