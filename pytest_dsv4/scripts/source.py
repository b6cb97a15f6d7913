"""The source of a function or a class, with only what one case needs of it."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Collection
from typing import Any

Definition = ast.FunctionDef | ast.ClassDef


class NotPlain(Exception):
    """The check cannot be written out, so its script replays it through the package."""


def definition_of(code: Any, absent: Collection[str], comments: bool = False) -> Definition:
    """Without annotations, docstrings, or what it does only `if NAME is not None`."""
    text = textwrap.dedent(inspect.getsource(code))
    if comments:  # between statements, one survives the syntax tree as a call
        text = re.sub(r"(?m)^( +)# (.*)$", lambda found: f"{found[1]}_comment({found[2]!r})", text)
    (definition,) = _Plain(absent).visit(ast.parse(text)).body
    assert isinstance(definition, Definition)
    return definition


def lines_of(*nodes: ast.AST) -> list[str]:
    text = "\n".join(ast.unparse(ast.fix_missing_locations(node)) for node in nodes)
    text = re.sub(r"(?m)_comment\((.*)\)$", lambda found: f"# {ast.literal_eval(found[1])}", text)
    return re.sub(r":\n\n", ":\n", text).splitlines()


def names_read_by(*nodes: ast.AST) -> list[str]:
    names = (name for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Load)))


class _Plain(ast.NodeTransformer):
    def __init__(self, absent: Collection[str]) -> None:
        self._absent = absent

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        name, asked, _ = ast.unparse(node.test).partition(" is not None")
        return node.orelse if asked and name in self._absent else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        node.returns = None
        self.generic_visit(node)
        return node if node.body else None

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        self.generic_visit(node)
        node.body = node.body or [ast.Pass()]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return node.value and ast.Assign([node.target], node.value, lineno=node.lineno)

    def visit_arg(self, node: ast.arg) -> Any:
        return ast.arg(node.arg)

    def visit_Expr(self, node: ast.Expr) -> Any:
        return None if isinstance(node.value, ast.Constant) else node


def may_return(target: Any) -> bool:
    """False only where the source of a call to it shows that there is no result."""
    function = target.__call__ if inspect.isclass(target) else target
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError, TypeError):
        return True
    return function.__name__ == "<lambda>" or any(
        isinstance(node, ast.Return) and node.value for node in nodes
    )
