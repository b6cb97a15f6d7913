"""`python -m docgen [REPORT ...]`, from the root of a clone."""

from __future__ import annotations

import argparse
from pathlib import Path

from docgen import verdicts
from docgen.pages import DOCS, generated
from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report.reports import read_report


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m docgen", description="rewrite the generated pages of the docs"
    )
    parser.add_argument(
        "reports", nargs="*", type=Path, metavar="REPORT", help="add its verdicts on a release"
    )
    try:
        verdicts.record([read_report(path) for path in parser.parse_args().reports])
    except BadInput as problem:
        parser.error(str(problem))
    for name, text in generated().items():
        (DOCS / name).parent.mkdir(exist_ok=True)
        (DOCS / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
