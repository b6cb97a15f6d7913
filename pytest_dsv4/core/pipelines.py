"""Chains targets, so that one graph holds a producer and its consumer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import get_args

from pytest_dsv4.core.contracts import contract_names, find_contract
from pytest_dsv4.core.declaring import attach, declaration
from pytest_dsv4.core.targets import Fault, Keywords, Serves, Target
from pytest_dsv4.core.validation import build, require


class Pipeline:
    def __init__(self, stages: Sequence[object]) -> None:
        self.stages = stages


def pipeline(*stages: object, name: str | None = None) -> Pipeline:
    """Targets that feed one another in one graph, such as a `metadata` and a `topk` target.

    Assign the result to a name in your module.
    """
    return chain(stages, name)


def chain(stages: Sequence[object], name: str | None, fault: Fault | None = None) -> Pipeline:
    targets = tuple(filter(None, map(declaration, stages)))
    chains = {c.stages: c.name for c in map(find_contract, contract_names()) if c.stages}
    contract = chains.get(tuple(target.contract for target in targets), "")
    valid = "; or ".join(", ".join(stages) for stages in sorted(chains))
    require(
        contract and len(targets) == len(stages),
        f"a pipeline takes one target of each of these contracts, in order: {valid}",
    )
    each = [target.keywords for target in targets]
    named = dict.fromkeys(device for k in each for device in k.devices)
    devices = [device for device in named if all(target.runs_on(device) for target in targets)]
    require(devices, "the stages of a pipeline must share a device")
    name = name or "+".join(target.name for target in targets)
    keywords = {
        "name": name,
        "devices": devices,
        "capturable": all(k.capturable for k in each),
        "unavailable": next(filter(None, (k.unavailable for k in each)), None),
        "version": ", ".join(dict.fromkeys(k.version for k in each if k.version)) or None,
        "serves": max((k.serves for k in each), key=(*get_args(Serves), None).index),
        "path": ", then ".join(target.keywords.path or target.name for target in targets),
    }
    described = Target(
        name=name,
        contract=contract,
        inputs=frozenset(),
        features=frozenset(),
        keywords=build(Keywords, keywords, "keyword"),
        code="+".join(target.code for target in targets),
        fault=fault,
        stages=targets,
    )
    return attach(Pipeline(stages), described)
