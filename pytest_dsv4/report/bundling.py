"""Copies, out of this package's source, just the definitions that some names depend on.

So a stand-alone script runs the very oracle that gave the verdict, and not a second one.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "pytest_dsv4"
_ROOT = Path(__file__).parents[2]

# Declaring needs the whole suite. A script is told what was declared, so there it does nothing.
_INERT = "def {}(*args, **kwargs):\n    return lambda code: code"
_CHAIN = "def {}:\n    return Pipeline(stages)"
_REPLACED = {
    ("core.targets", "declare"): _INERT.format("declare"),
    ("core.targets", "control"): _INERT.format("control"),
    ("core.clauses", "clause"): _INERT.format("clause"),
    ("core.pipelines", "chain"): _CHAIN.format("chain(stages, *args)"),
    ("strategies", "like"): _INERT.format("like"),
    ("strategies", "cases"): _INERT.format("cases"),
}
# No method of these classes is called from outside the package, so the unused can go.
_PRUNED = ("contracts.", "core.", "harness.stepping", "harness.guards", "harness.blaming")

Function = ast.FunctionDef


def path_of(module: str) -> Path | None:
    """Where one of our own modules is."""
    if module.partition(".")[0] != PACKAGE:
        return None
    base = _ROOT.joinpath(*module.split("."))
    return next((p for p in (base.with_suffix(".py"), base / "__init__.py") if p.is_file()), None)


class Bundle:
    def __init__(self) -> None:
        self._statements: dict[str, list[ast.stmt]] = {}
        self._needed: dict[str, set[str]] = {}
        self._attributes: set[str] = set()
        self._waiting: list[tuple[str, Function]] = []
        """Methods that nothing is yet known to call."""

    def need(self, module: str, name: str) -> None:
        if path_of(f"{module}.{name}"):  # a submodule, which brings in what is used of it
            self._load(f"{module}.{name}")
            return
        statements = self._load(module)
        if name not in self._needed[module]:
            self._needed[module].add(name)
            for statement in statements:
                if name in _bound_by(statement):
                    self._follow_statement(module, statement)

    def need_for(self, code: ast.Module) -> None:
        """What code outside the package takes from it."""
        self._statements[""], self._needed[""] = _statements_of("", code), set()
        self._follow("", code)

    def files(self) -> Iterator[tuple[str, str]]:
        """Each file's path and text."""
        while ready := [item for item in self._waiting if item[1].name in self._attributes]:
            self._waiting = [item for item in self._waiting if item not in ready]
            for module, method in ready:
                self._follow(module, method)
        unused = [method for _, method in self._waiting]
        for module in sorted(filter(None, self._statements)):
            kept = [s for s in self._statements[module] if _bound_by(s) & self._needed[module]]
            for statement in kept:
                if isinstance(statement, ast.ClassDef):
                    statement.body = [s for s in statement.body if s not in unused] or [ast.Pass()]
            path = path_of(module)
            assert path is not None
            yield path.relative_to(_ROOT).as_posix(), "\n".join(map(ast.unparse, kept))

    def _load(self, module: str) -> list[ast.stmt]:
        if module not in self._statements:
            path = path_of(module)
            tree = ast.parse(path.read_bytes() if path else "")
            self._statements[module], self._needed[module] = _statements_of(module, tree), set()
        return self._statements[module]

    def _follow_statement(self, module: str, statement: ast.stmt) -> None:
        pruned = module.removeprefix(f"{PACKAGE}.").startswith(_PRUNED)
        if not (pruned and isinstance(statement, ast.ClassDef)):
            self._follow(module, statement)
            return
        for part in (*statement.bases, *statement.decorator_list, *statement.body):
            # `__post_init__` only validates, and waits for a call that never comes.
            if isinstance(part, Function) and (part.name[:2] != "__" or "post" in part.name):
                self._waiting.append((module, part))
            else:
                self._follow(module, part)

    def _follow(self, module: str, code: ast.AST) -> None:
        nodes = list(_evaluated(code))
        modules = dict(pair for n in (*self._statements[module], *nodes) for pair in _modules(n))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and path_of(node.module or ""):
                for alias in node.names:
                    self.need(str(node.module), alias.name)
            elif isinstance(node, ast.Name) and module:
                self._need_if_bound(module, node.id)
            elif isinstance(node, ast.Attribute):
                self._attributes.add(node.attr)
                if owner := modules.get(ast.unparse(node.value)):
                    self.need(owner, node.attr)

    def _need_if_bound(self, module: str, name: str) -> None:
        if any(name in _bound_by(statement) for statement in self._statements[module]):
            self.need(module, name)


def _statements_of(module: str, tree: ast.Module) -> list[ast.stmt]:
    """The top level, with one name to each import, and with what a script has no use for gone."""
    statements: list[ast.stmt] = []
    for statement in _Plain(module).visit(tree).body if module else tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                statements.append(single := copy.copy(statement))
                single.names = [alias]
        else:
            statements.append(statement)
    return statements


class _Plain(ast.NodeTransformer):
    """Drops docstrings, pictures and the annotations that nothing reads."""

    def __init__(self, module: str) -> None:
        self._module = module.removeprefix(f"{PACKAGE}.")

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        if replacement := _REPLACED.get((self._module, node.name)):
            return ast.parse(replacement).body[0]
        if node.name == "pictures":
            return ast.parse("def pictures(self, row):\n    return ()").body[0]
        if self._module.startswith("conformance."):
            node.decorator_list = []
        node.returns = None
        return self._with_a_body(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return self._with_a_body(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        read_by_triton = node.annotation and "constexpr" in ast.unparse(node.annotation)
        return node if read_by_triton else ast.arg(node.arg)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        is_text = isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
        return None if is_text else self.generic_visit(node)

    def _with_a_body(self, node: Function | ast.ClassDef) -> ast.AST:
        self.generic_visit(node)
        node.body = node.body or [ast.Pass()]
        return node


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, Function | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)}
    return set()


def _modules(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The names under which an import binds modules of ours."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            if path_of(prefix + alias.name):
                yield alias.asname or alias.name, prefix + alias.name


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """As `ast.walk`, without what only a type checker looks at."""
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.AnnAssign) and child is node.annotation):
            yield from _evaluated(child)
