"""A `smoke` run on the installed vLLM, on the targets that another commit has too."""

from __future__ import annotations

from benchmarks.runs import Options, run_suite
from benchmarks.tables import print_table


def measure(options: Options) -> None:
    if not options.against:
        raise SystemExit("waiting needs --against=FOLDER")
    smoke = "--dsv4-profile=smoke"
    other = run_suite(options, smoke, "--dsv4-target=vllm", checkout=options.against)
    targets = sorted({f"--dsv4-target={result.target}" for result in other.results})
    runs = {options.against.name: other, "this commit": run_suite(options, smoke, *targets)}
    print_table(
        ("Run", "Checks", "Violations", "Cases", "Seconds"),
        (
            [
                label,
                sum(result.checked for result in run.results),
                sum(result.outcome == "violation" for result in run.results),
                run.cases,
                run.seconds,
            ]
            for label, run in runs.items()
        ),
    )
