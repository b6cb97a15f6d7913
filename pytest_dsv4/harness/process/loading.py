"""Imports the modules and files that declare targets and clauses."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_dsv4.core.clauses import Clause, register
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import AdapterError, BadInput, NoSuchModule, summarise
from pytest_dsv4.core.targets import Target


def discover(source: str) -> list[Target]:
    """The targets in a module, in a `.py` file, or in one of our own packages.

    `package:a,b` stands for the modules named a or b, anywhere in that package.
    """
    package, _, names = source.partition(":") if source.startswith("pytest_dsv4.") else ("", "", "")
    modules = {source: load(package or source)}
    for found in pkgutil.walk_packages(
        getattr(modules[source], "__path__", ()) if package else (), f"{package}."
    ):
        if not names or found.name.rpartition(".")[2] in names.split(","):
            modules[found.name] = load(found.name)
    targets: dict[int, Target] = {}
    for origin, declaring in modules.items():
        for attribute, code in _members(declaring):
            if (target := declaration(code)) and id(code) not in targets:
                targets[id(code)] = dataclasses.replace(target, source=origin, attribute=attribute)
    return list(targets.values())


def load_clauses(source: str) -> list[Clause]:
    """Register the clauses that a user's module or file declares."""
    if source.startswith("pytest_dsv4."):
        return []
    found = [
        dataclasses.replace(value, source=source, attribute=attribute)
        for attribute, value in _members(load(source))
        if isinstance(value, Clause) and not value.body.__module__.startswith("pytest_dsv4.")
    ]
    for own in found:
        register(own)
    return found


def own_files(source: str) -> list[str]:
    """Of the loaded modules that no package installed, and of those that the source names."""
    if source.startswith("pytest_dsv4."):
        return []
    values = [value for _, value in _members(load(source))]
    homes = (inspect.getmodule(v) for v in values if inspect.ismodule(v) or callable(v))
    named = {home.__name__.partition(".")[0] for home in homes if home}
    shared = {"pytest_dsv4", "torch", "triton", "__main__", *sys.stdlib_module_names}
    files = {str(load(source).__file__)}
    for name, module in list(sys.modules.items()):
        file, package = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if file and package not in shared and (package in named or "-packages" not in file):
            files.add(file)
    return sorted(files)


def code_of(target: Target) -> Any:
    return member(target.source, target.attribute)


def member(source: str, attribute: str) -> Any:
    found = dict(_members(load(source))).get(attribute)
    if found is None:
        raise BadInput(f"{source} declared {attribute} once, and now does not")
    return found


def _members(module: ModuleType) -> Iterator[tuple[str, object]]:
    """A module's values, and the items of its lists, which is how a factory returns targets."""
    for name, value in list(vars(module).items()):
        yield name, value
        if type(value) in (list, tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))


def load(source: str) -> ModuleType:
    try:
        if source.endswith(".py"):
            return _load_file(Path(source).absolute())
        return importlib.import_module(source)
    except (BadInput, AdapterError) as problem:
        raise BadInput(f"{source}: {problem}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as problem:  # `pytest.importorskip` raises no `Exception`
        if isinstance(problem, ModuleNotFoundError) and f"{source}.".startswith(f"{problem.name}."):
            raise NoSuchModule(source) from None
        raise BadInput(f"{source} failed to import: {summarise(problem)}") from None


def package_root(file: Path) -> Path:
    """The folder from which the file's package, if it has one, is imported."""
    root = file.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    return root


def _load_file(path: Path) -> ModuleType:
    root = package_root(path)
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))  # as `python file.py` would, so that its neighbours import
    # Inside its package, so that relative imports work, but under a name that hides no module.
    unique = f"_dsv4_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    name = ".".join((*path.parent.relative_to(root).parts, unique))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
