"""`python -m pytest_dsv4`: `compare` for reports, and `coverage` for an engine's defaults."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.validation import require
from pytest_dsv4.report import coverage, layout, serving
from pytest_dsv4.report.differences import differences
from pytest_dsv4.report.folder import prepare_folder, write_report
from pytest_dsv4.report.message import one_line
from pytest_dsv4.report.reports import Report, merge, read_report
from pytest_dsv4.report.table import aligned, table_lines


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "coverage":
            generation = options.model and MODELS[options.model].generation
            print(*coverage.table_lines(options.engine, generation, options.platform), sep="\n")
        else:
            _compare(options.reports, options.out, options.all, options.one_sided)
    except BrokenPipeError:  # as after `| head`
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    except (BadInput, OSError) as problem:
        print(f"dsv4: {one_line(str(problem))}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pytest_dsv4")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "show where reports differ, and merge them: before and after a fix, or several GPUs"
    command = commands.add_parser("compare", help=about, description=about)
    command.add_argument(
        "reports", nargs="+", metavar="[LABEL=]REPORT", help="a report.json, or its folder"
    )
    command.add_argument("--out", type=Path, metavar="DIR", help="write the merged report to DIR")
    command.add_argument("--all", action="store_true", help="print the whole table too")
    command.add_argument(
        "--one-sided", action="store_true", help="list the checks that only some runs made too"
    )

    about = (
        "list the kernels that an engine runs by default, each with its target or why it has none"
    )
    command = commands.add_parser("coverage", help=about, description=about)
    command.add_argument("engine", type=str.lower, choices=serving.engines())
    command.add_argument("--model", type=str.lower, choices=MODELS, help="only that model's")
    command.add_argument(
        "--platform", type=str.lower, choices=get_args(serving.Platform), help="only that one's"
    )
    return parser


def _compare(texts: Sequence[str], out: Path | None, whole: bool, one_sided: bool) -> None:
    paths = _labelled(texts)
    report = merge({label: read_report(path) for label, path in paths.items()})
    if out:
        folders = {(path if path.is_dir() else path.parent).resolve() for path in paths.values()}
        is_input = out.resolve() in folders and (out / "report.json").exists()
        require(not is_input, f"--out={out} would overwrite one of the reports")
        prepare_folder(out)
        write_report(out, report, one_sided)
    for line in _lines(report, whole, one_sided):
        print(one_line(line))


def _labelled(texts: Sequence[str]) -> dict[str, Path]:
    paths: dict[str, Path] = {}
    for text in texts:
        label, equals, rest = text.partition("=")
        if not (label and equals) or Path(text).exists():
            label, rest = text.removesuffix("report.json").rstrip("/") or text, text
        require(label not in paths, f"two reports are labelled {label!r}; write LABEL=REPORT")
        paths[label] = Path(rest).expanduser()
    return paths


def _lines(report: Report, whole: bool, one_sided: bool) -> list[str]:
    lines = list(layout.warnings(report))
    for label, environment in report.runs.items():
        about = dict(layout.conditions(environment, [r for r in report.results if r.run == label]))
        lines.append(
            f"{label}: {about.get('Hardware', 'no device')}; {about.get('Results', 'no results')}"
        )
        lines += (f"  {line}" for line in layout.coverage_of(environment))
    if whole:
        lines += ["", *table_lines(report.results, shutil.get_terminal_size().columns)]
    rows, notes = differences(report, one_sided)
    table = aligned([("target", "clause", *report.runs), *rows])
    return [*lines, "", *notes, *(table if rows else ())]


if __name__ == "__main__":
    sys.exit(main())
