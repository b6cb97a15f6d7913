"""How a conventional test calls a target, and which features it tries."""

from __future__ import annotations

from typing import Any

import torch

from pytest_dsv4.harness.run.subject import Subject


def call(subject: Subject, **inputs: object) -> Any:
    inputs = {**dict.fromkeys(subject.target.inputs), **inputs, "device": subject.device}
    with torch.device("cpu"):  # the default that the target expects
        target = subject.start(inputs)
        with subject.running():
            target.plan(inputs)
            return target(inputs)


def alone_and_with_each(subject: Subject, *features: str) -> list[set[str]]:
    required = set(subject.target.keywords.requires)
    optional = [name for name in features if name in subject.target.features - required]
    return [required, *({*required, name} for name in optional)]


def only(names: set[str], **inputs: object) -> dict[str, object]:
    return {name: value for name, value in inputs.items() if name in names}
