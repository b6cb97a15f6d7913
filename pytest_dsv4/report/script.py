"""A script that repeats one violation: a regression test, which also runs as a file."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pytest_dsv4.report.message import failure_message, one_line
from pytest_dsv4.report.results import Result

CPU_FOLDER = "dsv4_cpu"
"""The name of the copy of `harness/cpu` that lies beside the scripts that need it."""

_RACE_TRIES = 6
_IMPORTS = {
    **{name: f"import {name}" for name in ("faulthandler", "json", "os", "subprocess", "sys")},
    "tempfile": "import tempfile",
    "importlib": "import importlib.util",
    "mock": "from unittest import mock",
    "Path": "from pathlib import Path",
    "torch": "import torch",
    "traceback": "import traceback",
}
_REPLAY = """\
# The suite runs the case, in the file beside this one, so pytest-dsv4 must be installed.
with tempfile.TemporaryDirectory() as report:
    case = Path(__file__).with_suffix(".json")
    options = [f"--dsv4-replay={{case}}", f"--dsv4-report={{report}}"]
    options += {options}
    subprocess.run([sys.executable, "-m", "pytest", "-p", "pytest_dsv4", *options], check=False)
    (result,) = json.loads(Path(report, "report.json").read_text())["results"]
assert result["kind"] != {kind!r}, result["detail"]
if result["outcome"] != "pass":
    raise RuntimeError(result["detail"])"""
_MAIN = """\
if __name__ == "__main__":  # exits with 1 if the violation repeats, and 2 on any other failure
    try:
        {test}()
    except {caught}:
        print(trace := traceback.format_exc(), file=sys.stderr)
        sys.exit(1 if {repeats} else 2)"""


@dataclass(frozen=True)
class Parts:
    """Of a script that calls the target itself."""

    imports: list[str]
    definitions: list[list[str]]
    preamble: list[str]
    body: list[str]
    tensors: bytes


def calling(result: Result, parts: Parts) -> str:
    body = list(parts.body)
    if parts.tensors:
        file = "Path(__file__).with_suffix('.pt')"
        body.insert(0, f"saved = torch.load({file}, map_location={result.device!r})")
    if not result.repeats or result.kind == "unstable":
        body = [f"for _ in range({_RACE_TRIES}):  # it may be a race", *indented(body)]
    if result.kind == "hang":
        deadline = "faulthandler.dump_traceback_later(int(os.getenv('DEADLINE', 120)), exit=True)"
        body = [deadline, *body, "faulthandler.cancel_dump_traceback_later()"]
    body = [*_in_place_of_a_gpu(result, body), *parts.preamble, *body]
    return _whole(result, parts.imports, parts.definitions, body, _sign_of(result))


def replaying(result: Result, sources: Sequence[str]) -> str:
    """`sources` are those that a command must name."""
    options = repr([f"--dsv4-device={result.device}", *(f"--dsv4-target={s}" for s in sources)])
    if result.kind == "hang":
        options += " + [f\"--dsv4-timeout={os.getenv('DEADLINE', 120)}\"]"
    return _whole(result, [], [], _REPLAY.format(options=options, kind=result.kind).splitlines())


def _in_place_of_a_gpu(result: Result, body: Sequence[str]) -> list[str]:
    was_lost = result.kind in ("hang", "crash")  # so the worker could not say what it ran
    needs = {
        "activation": was_lost or any("Triton" in what for what in result.simulated),
        "emulation": any("emulation.Graph(" in line for line in body),
    }
    modules = ", ".join(name for name, needed in needs.items() if needed)
    if result.device != "cpu" or not modules:
        return []
    return [
        "sys.path.append(str(Path(__file__).parent))",
        f"from {CPU_FOLDER} import {modules}  # in place of a GPU",
    ]


def _sign_of(result: Result) -> str | None:
    """What the traceback holds, where no assertion of the script's is to fail."""
    if result.kind == "crash":
        return "CUDA error"
    if result.kind == "hang":
        return "Timeout ("  # never: the deadline ends the process
    if result.kind == "exception":
        named = re.match(r"(?:during graph capture: )?(\w+):", result.detail)
        return f"{named[1]}" if named and named[1] != "error" else "CUDA error"
    return None


def _whole(
    result: Result,
    imports: Iterable[str],
    definitions: Iterable[list[str]],
    body: list[str],
    sign: str | None = None,
) -> str:
    test = "test_" + re.sub(r"\W", "_", result.clause)
    # The script's own assertions are the only ones whose frame is the last and in this file.
    own = "'AssertionError' in trace and __file__ in trace.rpartition('  File ')[2]"
    caught = "BaseException" if sign == "SystemExit" else "Exception"
    main = _MAIN.format(test=test, caught=caught, repeats=f"{sign!r} in trace" if sign else own)
    blocks = [*definitions, [f"def {test}():", *indented(body)], [main]]
    code = "\n\n\n".join("\n".join(lines) for lines in blocks)
    used = (line for name, line in _IMPORTS.items() if re.search(rf"\b{name}[.(]", code))
    lines = sorted({*imports, *used}, key=lambda line: (line.startswith("from"), line))
    own_library = [n for n in lines if n.split()[1].partition(".")[0] in sys.stdlib_module_names]
    groups = filter(None, (own_library, [line for line in lines if line not in own_library]))
    return f"{_comments(result)}\n" + "\n\n".join(map("\n".join, groups)) + f"\n\n\n{code}\n"


def _comments(result: Result) -> str:
    seen = textwrap.shorten(one_line(result.detail), 180)
    lines = (failure_message(result).partition("\n")[0], result.rule, seen)
    wrapped = (part for line in lines for part in textwrap.wrap(one_line(line), 98))
    # On one of the first two lines, Python would take this for the file's encoding.
    return (
        "\n".join(f"# {line}" for line in wrapped)
        .replace("coding:", "coding :")
        .replace("coding=", "coding =")
    )


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
