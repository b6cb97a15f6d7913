"""A script that repeats one violation with nothing but torch and the target."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections import defaultdict
from collections.abc import Sequence

from pytest_dsv4.core.clauses import Clause
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.targets import Target
from pytest_dsv4.report.bundling import PACKAGE, Bundle, path_of
from pytest_dsv4.report.message import failure_message
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.user_files import files_behind

_MARK = "# ---- file: "
_OUR_OWN = f"{PACKAGE}.contracts."

_HEAD = """\
# Repeats a violation that pytest-dsv4 found. Run it as a file, where that run was started.
# Exit status: 1 if the violation repeats, 0 if it does not, 2 if it fails in another way.
#
{message}
import os, pathlib, re, sys, tempfile, traceback
{environment}

def check():
{imports}

    case = {case}
    target = {target}
    rule = {rule}
    for _ in range({tries}):
        with {surroundings}:
            subject = Subject(target, member(target.source, target.attribute), DEVICE)
            rule({trial}(case, subject))
        if subject.spoils_worker:
            break


def main():
    from pytest_dsv4.core.errors import Violation

    try:
        check()
    except Violation as violation:
        if violation.__cause__:
            traceback.print_exception(violation.__cause__)
        print(f"FAILED, {{violation.kind}}: {{violation}}")
        return 1 if {same_kind} else 2
    except Exception as problem:
        traceback.print_exc()
        return {other_status}
    print("passed")
    return 0


sys.path += map(os.path.abspath, {folders!r})
"""
_WITH_THE_PACKAGE = "sys.exit(main())  # the target is a part of pytest-dsv4, so that is needed\n"
_UNPACKING = f"""\
# What follows the exit is those parts of the suite that the check runs. They are unpacked first.
with tempfile.TemporaryDirectory() as folder:
    _, *parts = re.split(r"(?m)^{_MARK}(.+)$", pathlib.Path(__file__).read_text("utf-8"))
    for name, text in zip(parts[::2], parts[1::2]):
        path = pathlib.Path(folder, name.strip())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("from __future__ import annotations" + text, "utf-8")
    sys.path.insert(0, folder)
    sys.exit(main())
"""


def render(
    result: Result, target: Target, clause: Clause, case: Case, folders: Sequence[str]
) -> str:
    """The sources, and the `folders` to import from, are as the script should name them."""
    in_the_package = target.source.startswith(_OUR_OWN)
    sources = () if in_the_package else filter(None, (target.source, clause.source))
    own_texts = [file.read_bytes() for source in sources for file in files_behind(source)]
    contract, names = find_contract(target.contract), _Names()
    names.add(f"{PACKAGE}.harness.loading", "member")
    names.add(f"{PACKAGE}.harness.subject", "Subject")
    surroundings = f"{names.add('contextlib', 'nullcontext')}()"
    if contract.surroundings:
        surroundings = f"{names.of(contract.surroundings)}(case, target)"
    rule = f"member({clause.source!r}, {clause.attribute!r})" if clause.source else ""
    if rule and in_the_package:  # where declaring is not left out
        rule += ".body"
    fields = {
        "case": names.literal(case),
        "target": names.literal(target),
        "rule": rule or names.of(clause.body),
        "trial": names.add(*contract.trial.split(":")),
        "surroundings": surroundings,
        "other_status": "1 if isinstance(problem, AssertionError) else 2" if rule else "2",
        "same_kind": f"violation.kind == {result.kind!r}",
        "folders": [".", *folders],
        "tries": 1 if result.repeats and result.kind != "unstable" else 6,
    }
    comments = "\n".join(f"#   {line}" for line in failure_message(result).split("\n"))
    imports = [*names.imports(), *_preparation(result, own_texts)]
    head = _HEAD.format(
        message=comments,
        environment=_environment(result),
        imports="\n".join(f"    {line}" for line in imports),
        **fields,
    )
    if in_the_package:
        return head + _WITH_THE_PACKAGE
    files = dict(_bundle(head, target, own_texts).files())
    for path in contract.files(case) if contract.files else ():
        text = path.read_text(encoding="utf-8") if path.suffix == ".py" else ""
        name = path.as_posix().rpartition(f"/{PACKAGE}/")[2]
        files[f"{PACKAGE}/{name}"] = re.sub(r"from __future__ .*\n", "", text)
    return head + _UNPACKING + "".join(f"\n{_MARK}{n}\n{text}\n" for n, text in files.items())


def _environment(result: Result) -> str:
    lines = ["", f"DEVICE = {result.device!r}"]
    if result.device == "cpu":
        lines.append('os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")')
    return "\n".join(lines) + "\n"


def _preparation(result: Result, own_texts: Sequence[bytes]) -> list[str]:
    lines = []
    if any(b"hypothesis" in text for text in own_texts):  # for strategies that go undrawn
        lines += [
            "from importlib.machinery import ModuleSpec",
            "from unittest.mock import MagicMock",
            'for name in ("hypothesis", "hypothesis.strategies"):',
            "    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))",
        ]
    if result.device == "cpu" and _may_use_triton(result):
        lines += ["import importlib.util", 'if importlib.util.find_spec("triton"):']
        lines += [f"    from {PACKAGE}.harness.interpreter import repair", "    repair()"]
    if result.kind == "hang":
        lines += ["import faulthandler"]
        lines += ['faulthandler.dump_traceback_later(int(os.getenv("DEADLINE", 120)), exit=True)']
    return lines


def _may_use_triton(result: Result) -> bool:
    """A worker that was lost could not say."""
    return result.kind in ("hang", "crash") or any("Triton" in what for what in result.simulated)


def _bundle(head: str, target: Target, own_texts: Sequence[bytes]) -> Bundle:
    bundle = Bundle()
    for name in ("AdapterError", "Backend", "DecodeMetadata", "Launch", "Violation"):
        bundle.need(PACKAGE, name)  # which any helper of the target's may use
    bundle.need_for(ast.parse(head))
    if path_of(target.source):
        bundle.need(target.source, target.attribute.partition("[")[0])
    for text in own_texts:
        bundle.need_for(ast.parse(text))
    return bundle


class _Names:
    """Writes values as Python, and remembers what must be imported for that."""

    def __init__(self) -> None:
        self._local: dict[tuple[str, str], str] = {}

    def add(self, module: str, name: str) -> str:
        taken = sum(other == name for _, other in self._local)
        return self._local.setdefault((module, name), f"{name}{taken + 1}" if taken else name)

    def of(self, code: object) -> str:
        return self.add(code.__module__, getattr(code, "__name__", ""))

    def literal(self, value: object) -> str:
        if dataclasses.is_dataclass(value):
            fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
            given = (f"{f.name}={self.literal(v)}" for f, v in fields if v != f.default)
            return f"{self.of(type(value))}({', '.join(given)})"
        if isinstance(value, tuple):
            if len(value) > 2 and value == value[:1] * len(value):
                return f"({self.literal(value[0])},) * {len(value)}"
            return f"({', '.join(map(self.literal, value))}{',' * (len(value) == 1)})"
        return f"frozenset({sorted(value)!r})" if isinstance(value, frozenset) else repr(value)

    def imports(self) -> list[str]:
        by_module = defaultdict(list)
        for (module, name), local in self._local.items():
            by_module[module].append(name if name == local else f"{name} as {local}")
        return [f"from {m} import {', '.join(names)}" for m, names in sorted(by_module.items())]
