"""Reads a `.pt` or `.safetensors` file of named values. That never runs code."""

from __future__ import annotations

import contextlib
import importlib
import json
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.validation import require

MAX_BYTES = 2**32


def read_values(path: Path) -> dict[str, Any]:
    """Tensors, on the CPU, and plain values. None counts as absent."""
    require(path.exists(), "it does not exist")
    require(path.is_file(), "it is not a regular file")
    require(path.stat().st_size <= MAX_BYTES, f"it is larger than the limit of {MAX_BYTES} bytes")
    try:
        values = _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except BadInput:
        raise
    except Exception as problem:  # each format's reader has many of its own
        raise BadInput(
            f"it is no {path.suffix or '.pt'} file, or is cut short: {problem}"
        ) from None
    hint = 'save a dict of the inputs, as in torch.save({"scores": scores, ...}, path)'
    require(isinstance(values, Mapping), f"it holds a {type(values).__name__}; {hint}")
    return {str(name): value for name, value in values.items() if value is not None}


def _pickled(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as problem:
        if needed := re.search(r"GLOBAL ([\w.]+)", str(problem)):
            why = f"to load it would run {needed[1]}"
            raise BadInput(f"{why}; save only tensors, numbers and strings") from None
        raise ValueError("torch cannot unpickle it") from None


def _safetensors(path: Path) -> Any:
    """Its metadata, which is all text, may hold the numbers."""
    try:
        library = importlib.import_module("safetensors")
    except ImportError:
        raise BadInput("to read it needs safetensors: pip install safetensors") from None
    with library.safe_open(path, "pt") as file:
        values = dict(file.metadata() or {})
        for name, text in values.items():
            with contextlib.suppress(ValueError):
                values[name] = json.loads(text)
        return values | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
