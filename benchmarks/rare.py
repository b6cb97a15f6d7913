"""How often `ci` finds two rare faults of earlier vLLM releases, with no pinned case."""

from __future__ import annotations

from benchmarks.catching import search, targets_in
from benchmarks.runs import Options
from benchmarks.tables import print_table

_FAULTS = {
    ("vllm 0.28.0", "vllm/cooperative"): "topk.plateaus",
    ("vllm 0.27.1", "vllm/persistent"): "topk.short-rows",
}


def measure(options: Options) -> None:
    rows = []
    for target in targets_in("pytest_dsv4.adapters.vllm:topk", options.device):
        if clause := _FAULTS.get((str(target.keywords.version), target.name)):
            seeds = range(options.seed, options.seed + options.seeds)
            each = [search(options.device, target, clause, seed) for seed in seeds]
            cases = [finding.cases for finding in each if finding.verdict.kind == "wrong"]
            rows.append(
                [f"{clause} on {target.name}", len(each), len(cases), max(cases, default=0)]
            )
    if not rows:
        raise SystemExit("rare needs vLLM 0.27.1 or 0.28.0")
    print_table(("Check", "Seeds", "Found", "Latest case"), rows)
