"""Python's words that mean something else to Triton's compiler than to its interpreter.

Compiled, `and`, `or`, `not`, `min` and `max` are elementwise, and a loop counts in tensors.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from .arguments import scalar

GLOBAL = "_repaired_syntax"
"""This module's name among the interpreter's globals, which it copies into each kernel's."""


def rewritten(original: Callable[..., ast.AST], *arguments: Any) -> ast.AST:
    tree = original(*arguments)
    _Rewriter().visit(tree)
    return ast.fix_missing_locations(tree)


class _Rewriter(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        delayed = [ast.Lambda(nothing, value) for value in node.values]
        return _call(logical, node, ast.Constant(isinstance(node.op, ast.Or)), *delayed)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(negated, node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            return _call(extreme, node, node.func, *node.args, keywords=node.keywords)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        loop = node.iter
        if isinstance(loop, ast.Call) and ast.unparse(loop.func).split(".")[-1] == "range":
            node.iter = _call(counters, loop, *loop.args, keywords=loop.keywords)
        return node


def _call(
    function: Callable[..., Any], at: ast.AST, *args: ast.expr, keywords: Any = ()
) -> ast.expr:
    name = ast.Attribute(ast.Name(GLOBAL, ast.Load()), function.__name__, ast.Load())
    return ast.copy_location(ast.Call(name, list(args), list(keywords)), at)


def logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Only an operand that is known at compile time cuts the rest short."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(_truth(value))
        elif bool(value) == is_or:
            return value
    semantic = interpreter.interpreter_semantic
    combine = semantic.logical_or if is_or else semantic.logical_and
    return functools.reduce(combine, tensors) if tensors else value


def negated(value: Any) -> Any:
    if isinstance(value, tl.tensor):
        return interpreter.interpreter_semantic.not_(_truth(value))
    return not value


def _truth(tensor: Any) -> Any:
    """An integer argument compiles here if it is 1, which a real launch makes a constant."""
    return interpreter.interpreter_semantic.cast(tensor, tl.int1)


def extreme(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if function in (min, max) and any(isinstance(value, tl.tensor) for value in args):
        choose = tl.core.minimum if function is min else tl.core.maximum
        semantic = interpreter.interpreter_semantic
        return functools.reduce(functools.partial(choose, **kwargs, _semantic=semantic), args)
    return function(*args, **kwargs)


def counters(
    arg1: Any, arg2: Any = None, step: Any = None, *hints: Any, **named: Any
) -> Iterator[Any]:
    """The parameters are `tl.range`'s."""
    semantic = interpreter.interpreter_semantic
    bounds = (*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step)
    types = (semantic.to_tensor(bound).dtype for bound in bounds)
    dtype = functools.reduce(semantic.integer_promote_impl, types)
    return (scalar(value, dtype) for value in range(*bounds))
