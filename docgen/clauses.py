"""A page for each contract's clauses, from `conformance/` and the controls."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Sequence

from pytest_dsv4.core.clauses import LEVELS, Clause, clauses_of
from pytest_dsv4.core.contracts import CONTROLS, contract_names
from pytest_dsv4.core.targets import Target
from pytest_dsv4.harness.process.loading import discover
from pytest_dsv4.report.markdown import code, table


def pages() -> dict[str, str]:
    """By path under `docs`."""
    targets = discover(CONTROLS)
    contracts = {name: [t for t in targets if t.contract == name] for name in contract_names()}
    return {
        "clauses/README.md": _index(contracts),
        **{f"clauses/{name}.md": _page(name, own) for name, own in contracts.items()},
    }


def _index(contracts: dict[str, list[Target]]) -> str:
    counts = {
        f"[`{name}`]({name}.md)": (
            len(clauses_of(name)),
            sum(bool(target.fault) for target in targets),
            sum(not target.fault for target in targets),
        )
        for name, targets in contracts.items()
    }
    rows = [(name, *map(str, numbers)) for name, numbers in counts.items()]
    rows.append(("all", *(str(sum(column)) for column in zip(*counts.values(), strict=True))))
    return "\n\n".join(
        (
            "# Clauses",
            table(("Contract", "Clauses", "Controls", "Legal variants"), rows),
            "A clause of any level can fail a run. Each level is also a marker, for `-m`.",
            table(("Level", "Meaning"), ((code(level), text) for level, text in LEVELS.items())),
        )
    )


def _page(contract: str, targets: Sequence[Target]) -> str:
    def row(clause: Clause) -> tuple[str, ...]:
        controls = [
            target for target in targets if target.fault and target.fault.clause == clause.id
        ]
        rule = " ".join(clause.text.split()).replace(clause.sent_by, "").strip()
        sender = clause.sent_by.removeprefix("Sent by ").removesuffix(".")
        return code(clause.id), clause.level, rule, sender, _names(controls)

    module = importlib.import_module(f"pytest_dsv4.conformance.{contract}")
    source = f"conformance/{contract}.py"
    return "\n\n".join(
        (
            f"# The `{contract}` clauses",
            inspect.getdoc(module) or "",
            f"They are written in [`{source}`](../../{source}).",
            table(
                ("Clause", "Level", "Rule", "Sent by", "Controls that it catches"),
                map(row, clauses_of(contract).values()),
            ),
            f"Legal variants: {_names([target for target in targets if not target.fault])}.",
        )
    )


def _names(targets: Sequence[Target]) -> str:
    return ", ".join(sorted(code(target.name.partition("/")[2]) for target in targets))
