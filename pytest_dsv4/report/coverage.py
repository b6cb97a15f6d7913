"""How much of what an engine runs by default has a target, and how much of it a run checked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import get_args

from pytest_dsv4.core.contracts import contract_names
from pytest_dsv4.core.models import Generation
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.serving import OUT_OF_SCOPE, Platform, Served, Stage, engines, serving_of


def of_a_run(
    results: Sequence[Result], platform: str | None, generation: Generation | None
) -> list[str]:
    """One line for each engine that has a target in the run."""
    checked = {result.target for result in results if result.checked and not result.idle}
    platform = platform if platform in get_args(Platform) else None
    lines = []
    for engine in engines():
        own = [r for r in results if r.serves and r.target.startswith(f"{engine}/")]
        if own:
            rows = rows_of(engine, generation, platform)
            line = _count(rows, lambda row: not checked.isdisjoint(row.targets), "checked")
            tabled = f"{engine} {serving_of(engine).release}"
            other = "" if own[0].version == tabled else f", going by the table of {tabled}"
            lines.append(f"{own[0].version} {_where(generation, platform)}{other}: {line}")
    return lines


def rows_of(engine: str, generation: str | None, platform: str | None) -> list[Served]:
    rows = (row for row in serving_of(engine).kernel if row.runs_in(generation, platform))
    return sorted(rows, key=lambda row: get_args(Stage).index(row.stage))


def table_lines(engine: str, generation: str | None, platform: str | None) -> Iterator[str]:
    rows = rows_of(engine, generation, platform)
    for stage in dict.fromkeys(row.stage for row in rows):
        yield f"{stage}: {_lack_of_a_contract(stage) or 'has a contract'}"
        for row in (row for row in rows if row.stage == stage):
            yield f"  {row.name}" + f" ({row.note})" * bool(row.note)
            yield f"    runs in: {'; '.join(row.runs)}"
            yield from (f"    caller: {caller}" for caller in row.callers)
            why = row.why or _lack_of_a_contract(stage)
            yield (
                f"    target: {', '.join(row.targets)}" if row.targets else f"    no target: {why}"
            )
        yield ""
    line = _count(rows, lambda row: bool(row.targets), "with a target")
    yield f"{engine} {serving_of(engine).release} {_where(generation, platform)}: {line}"


def _lack_of_a_contract(stage: Stage) -> str | None:
    if stage in contract_names():
        return None
    return "outside the suite's scope, and not counted" if stage in OUT_OF_SCOPE else "no contract"


def _where(generation: str | None, platform: str | None) -> str:
    return f"for {generation or 'either model'} on {platform or 'any platform'}"


def _count(rows: Sequence[Served], is_covered: Callable[[Served], bool], how: str) -> str:
    """A kernel with several uses counts once, and is covered if they all are."""
    kernels = dict.fromkeys((row.stage, row.name) for row in rows if row.stage not in OUT_OF_SCOPE)
    left = [k for k in kernels if not all(is_covered(r) for r in rows if (r.stage, r.name) == k)]
    parts = [name for stage, name in left if stage in contract_names()]
    if stages := Counter(stage for stage, _ in left if stage not in contract_names()):
        counts = ", ".join(f"{count} of {stage}" for stage, count in stages.items())
        parts.append(f"{'and ' * bool(parts)}those with no contract ({counts})")
    rest = f"; {'not checked' if how == 'checked' else 'without'}: {', '.join(parts)}"
    return f"{len(kernels) - len(left)} of {len(kernels)} default kernels {how}{rest * bool(left)}"
