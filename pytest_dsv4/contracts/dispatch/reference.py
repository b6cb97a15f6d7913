"""Reads what the installed FlashInfer's SM120 decode kernel serves, and fails closed."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal
from unittest import mock

from pytest_dsv4.core.declaring import target

OVERRIDE = "DSV4_FORCE_PADDED_DECODE"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capabilities:
    shape: Literal["pairs", "envelope", "none"] = "none"
    max_tokens: int = 0
    heads: frozenset[int] = frozenset()
    serves: Callable[[int, int], bool] = lambda heads, topk: False


def read_public_query() -> Capabilities | None:
    mla = importlib.import_module("flashinfer.mla")
    query = getattr(mla, "supported_sparse_mla_sm120_configs", None)
    if query is None:
        return None
    config = query()["dsv4"]
    heads = frozenset(config.supported_num_heads())
    return Capabilities("envelope", int(config.max_num_tokens), heads, config.supports_decode)


def read_private_table() -> Capabilities:
    module: Any = importlib.import_module("flashinfer.mla._sparse_mla_sm120")
    table, max_tokens = module._DECODE_DSV4_DISPATCH, int(module._DECODE_MAX_TOKENS)
    # Iterating an envelope either raises or gives only some of what it serves.
    if isinstance(table, set | frozenset | list | tuple | dict):
        heads = frozenset(heads for heads, _topk in table)
        return Capabilities("pairs", max_tokens, heads, lambda *pair: pair in table)
    candidates = range(1, module._DECODE_MAX_HEADS + 1)
    heads = frozenset(heads for heads in candidates if (heads, table.min_topk) in table)
    return Capabilities("envelope", max_tokens, heads, lambda *pair: pair in table)


def on_failure(problem: Exception) -> Capabilities:
    """The padded path is always right, and only slower. No FlashInfer is worth a dead server."""
    return Capabilities()


def read() -> Capabilities:
    try:
        return read_public_query() or read_private_table()
    except Exception as problem:
        return on_failure(problem)


@functools.cache
def capabilities() -> Capabilities:
    return read()


def forced_to_pad() -> bool:
    return os.environ.get(OVERRIDE, "").strip().lower() in ("1", "true", "yes", "on")


def fits(served: Capabilities, num_heads: int, num_tokens: int, topk: int) -> bool:
    try:
        # An envelope admits only plain ints.
        admitted = num_heads in served.heads and served.serves(int(num_heads), int(topk))
    except Exception:
        return False
    return admitted and num_tokens <= served.max_tokens


@functools.cache
def _logged() -> set[int]:
    """A cache, so that whatever clears `capabilities` clears this too."""
    return set()


def log_path(num_heads: int, native: bool, shape: str) -> None:
    if num_heads not in _logged():
        _logged().add(num_heads)
        path = "native" if native else "padded"
        logger.info("decode with %d heads takes the %s path (table: %s)", num_heads, path, shape)


def use_native_decode(num_heads: int, num_tokens: int, topk: int) -> bool:
    served = capabilities()
    native = not forced_to_pad() and fits(served, num_heads, num_tokens, topk)
    log_path(num_heads, native, served.shape)
    return native


@target("dispatch", name="reference/reader", reads_once=True, logger=__name__)
def reader(num_heads: int, num_tokens: int, topk: int, force_padded: bool | None) -> bool:
    with mock.patch.dict(os.environ):
        os.environ.pop(OVERRIDE, None)
        if force_padded is not None:
            os.environ[OVERRIDE] = str(int(force_padded))
        return use_native_decode(num_heads, num_tokens, topk)
