"""The kernels that a release's files name, found in their syntax alone."""

import ast
import re
from pathlib import Path


def _imports(tree, package):
    """Each name that an import binds, anywhere in the file, and what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (first, first)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join((*base, *filter(None, [node.module])))
            yield from ((a.asname or a.name, f"{module}.{a.name}") for a in node.names)


def _dotted(node):
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _uses(node, scope=""):
    """Each dotted name that is read, its enclosing function, and whether it is a Triton launch."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        nested = scope.endswith(")")  # a closure belongs to its function
        scope = scope if nested else f"{scope}.{node.name}".lstrip(".")
        scope += ")" * (isinstance(node, ast.FunctionDef) and not nested)
    is_launch = isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    if is_launch and (name := _dotted(node.func.value)):
        yield name, scope.rstrip(")"), True
    if name := _dotted(node):
        yield name, scope.rstrip(")"), False
        return
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from _uses(child, scope)


def parsed(folder, file):
    return ast.parse((folder / file).read_bytes())


def names_by_function(folder, file):
    """Every part of every name that each function or class reads, with imports resolved."""
    tree, found = parsed(folder, file), {}
    imports = list(_imports(tree, (folder.name, *Path(file).parent.parts)))
    for name, scope, _ in _uses(tree):
        first = name.partition(".")[0]
        meant = (full.rpartition(".")[2] for alias, full in imports if alias == first)
        found.setdefault(scope, set()).update(name.split("."), meant)
    return found


def kernels_in(folder, file, homes):
    """What it launches, each builder that it defines, and what it uses from modules in `homes`."""
    tree = parsed(folder, file)
    imports = list(_imports(tree, (folder.name, *Path(file).parent.parts)))
    classes = (node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    found = {name for name in classes if name.endswith("Builder")}
    for name, _, launched in _uses(tree):
        first, dot, rest = name.partition(".")
        meant = [full + dot + rest for alias, full in imports if alias == first]
        # vLLM wraps a kernel in an object, under a name such as `_STORE_KERNEL`.
        is_own = (launched and first != "self") or re.fullmatch(r"[A-Z\d_]+KERNEL", name)
        for full in [m for m in meant if re.search(homes, m)] or [name] * bool(is_own):
            # Of `module.Class.method`, the class.
            parts = full.removesuffix(".default").split(".")
            found.add(next((part for part in parts if re.match("[A-Z][a-z]", part)), parts[-1]))
    return {name for name in found if not name.isupper() or name.endswith("KERNEL")}
