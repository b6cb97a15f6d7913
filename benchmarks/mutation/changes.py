"""The one-token changes that can be made to a Triton function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

_OTHER_OPERATOR: dict[type[ast.AST], tuple[type[ast.AST], str]] = {
    ast.Lt: (ast.LtE, "< to <="),
    ast.LtE: (ast.Lt, "<= to <"),
    ast.Gt: (ast.GtE, "> to >="),
    ast.GtE: (ast.Gt, ">= to >"),
    ast.Eq: (ast.NotEq, "== to !="),
    ast.NotEq: (ast.Eq, "!= to =="),
    ast.Add: (ast.Sub, "+ to -"),
    ast.Sub: (ast.Add, "- to +"),
    ast.Mult: (ast.Add, "* to +"),
    ast.Div: (ast.Mult, "/ to *"),
    ast.FloorDiv: (ast.Mod, "// to %"),
    ast.Mod: (ast.FloorDiv, "% to //"),
    ast.BitAnd: (ast.BitOr, "& to |"),
    ast.BitOr: (ast.BitAnd, "| to &"),
    ast.LShift: (ast.RShift, "<< to >>"),
    ast.RShift: (ast.LShift, ">> to <<"),
    ast.And: (ast.Or, "and to or"),
    ast.Or: (ast.And, "or to and"),
}
# Their arguments give shapes and hints, so a change there does not compile, or means nothing.
_OF_SHAPES = ("arange", "reshape", "static_assert", "multiple_of", "max_contiguous", "permute")


class Change(NamedTuple):
    line: int
    """That of its statement. The `def` is line 1."""
    what: str
    make: Callable[[], None]


def changes_in(function: ast.FunctionDef, name: str) -> dict[str, Change]:
    """By a name such as `kernel:12.3 < to <=`: the third change in the statement on line 12."""
    return {
        f"{name}:{statement.lineno}.{number} {what}": Change(statement.lineno, what, make)
        for statement in statements_in(function)
        for number, (what, make) in enumerate(_within(statement), 1)
    }


def statements_in(function: ast.FunctionDef) -> list[ast.stmt]:
    found = (node for node in ast.walk(function) if isinstance(node, ast.stmt))
    return sorted((node for node in found if node is not function), key=lambda node: node.lineno)


def _within(node: ast.AST) -> Iterator[tuple[str, Callable[[], None]]]:
    if isinstance(node, ast.Assert) or _called(node) in _OF_SHAPES:
        return
    yield from _of(node)
    for child in ast.iter_child_nodes(node):
        is_an_axis = isinstance(child, ast.keyword) and child.arg == "axis"
        if not (isinstance(child, ast.stmt) or is_an_axis):
            yield from _within(child)


def _of(node: ast.AST) -> Iterator[tuple[str, Callable[[], None]]]:
    def setting(field: str, value: object) -> Callable[[], None]:
        return functools.partial(setattr, node, field, value)

    if isinstance(node, ast.Compare) and (other := _OTHER_OPERATOR.get(type(node.ops[0]))):
        yield other[1], setting("ops", [other[0](), *node.ops[1:]])
    elif isinstance(node, ast.BinOp | ast.AugAssign | ast.BoolOp):
        if other := _OTHER_OPERATOR.get(type(node.op)):
            yield other[1], setting("op", other[0]())
    elif isinstance(node, ast.Constant) and type(value := node.value) in (int, float):
        assert isinstance(value, int | float)
        changed = value + 1 if isinstance(value, int) or not value else 2 * value
        yield f"{value} to {changed}", setting("value", changed)
    elif isinstance(node, ast.Call) and _called(node) in ("load", "store"):
        kept = [keyword for keyword in node.keywords if keyword.arg not in ("mask", "other")]
        if any(keyword.arg == "mask" for keyword in node.keywords):
            yield "mask dropped", setting("keywords", kept)


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
