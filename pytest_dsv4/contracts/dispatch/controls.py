"""Controls and variants for the dispatch contract."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.dispatch import reference as reference
from pytest_dsv4.contracts.dispatch.reference import Capabilities
from pytest_dsv4.contracts.dispatch.stubs import folder_of
from pytest_dsv4.contracts.mutants import mutant

control = functools.partial(mutants.control, "dispatch")
variant = functools.partial(mutants.variant, "dispatch")
reader_with = functools.partial(mutant, reference.reader)


def _table_module() -> Any:
    return importlib.import_module("flashinfer.mla._sparse_mla_sm120")


def _iterate() -> Capabilities:
    pairs = {(heads, topk) for heads, topk in _table_module()._DECODE_DSV4_DISPATCH}
    return Capabilities("pairs", 64, frozenset(dict(pairs)), lambda *pair: pair in pairs)


def _assume(most_heads: int) -> Capabilities:
    return Capabilities("envelope", 64, frozenset(range(1, most_heads + 1)), lambda *pair: True)


def _catching_only(*caught: type[Exception]) -> Callable[..., bool]:
    def on_failure(problem: Exception) -> Capabilities:
        if not isinstance(problem, caught):
            raise problem
        return Capabilities()

    return reader_with(on_failure=on_failure)


def _guess_max_heads() -> Capabilities:
    return _assume(getattr(_table_module(), "_DECODE_MAX_HEADS", 128))


def _fits_any_tokens(served: Capabilities, num_heads: int, num_tokens: int, topk: int) -> bool:
    return reference.fits(served, num_heads, 1, topk)


def _read_one_token_too_many() -> Capabilities:
    served = reference.read()
    return dataclasses.replace(served, max_tokens=served.max_tokens + 1)


def _log_each_call(num_heads: int, native: bool, shape: str) -> None:
    reference.logger.info("%d %s %s", num_heads, "native" if native else "padded", shape)


def _as_installed(shape: str) -> dict[str, Any]:
    simulated = "a stub stood in for the installed FlashInfer"
    return {"flashinfer_folder": str(folder_of(shape)), "simulated": simulated}


_LOGGER = reference.logger.name

CONTROLS = [
    control("iterates", "contains-envelope", "exception")(reader_with(read=_iterate)),
    control("trusts-iteration", "iterable-envelope")(reader_with(read=_iterate)),
    control("fails-open", "module-absent")(reader_with(on_failure=lambda problem: _assume(128))),
    control("always-says-no", "pair-table")(reader_with(read=Capabilities)),
    control("ignores-token-limit", "pair-table")(reader_with(fits=_fits_any_tokens)),
    control("one-token-too-many", "contains-envelope")(reader_with(read=_read_one_token_too_many)),
    control("ignores-topk", "early-pair-table")(
        reader_with(
            fits=lambda served, heads, tokens, topk: reference.fits(served, heads, tokens, 512)
        )
    ),
    control("needs-flashinfer", "no-flashinfer", "exception")(_catching_only(AttributeError)),
    control("catches-only-import-errors", "import-raises", "exception")(
        _catching_only(ImportError)
    ),
    control("expects-the-table", "no-attribute", "exception")(_catching_only(ImportError)),
    control("guesses-max-heads", "no-max-heads")(reader_with(read_private_table=_guess_max_heads)),
    control("trusts-the-predicate", "predicate-raises", "exception")(_catching_only(ImportError)),
    control("unpacks-blindly", "table-of-triples", "exception")(_catching_only(ImportError)),
    control("reads-each-time", "reads-once", reads_once=True)(
        reader_with(capabilities=reference.read)
    ),
    control("override-ignored", "padded-override")(reader_with(forced_to_pad=lambda: False)),
    control("override-on-by-default", "padded-override")(
        reader_with(forced_to_pad=lambda: os.environ.get(reference.OVERRIDE) != "0")
    ),
    control("logs-each-call", "logs-once", logger=_LOGGER)(reader_with(log_path=_log_each_call)),
    control("logs-no-shape", "logs-once", logger=_LOGGER)(
        reader_with(log_path=lambda heads, native, shape: reference.log_path(heads, native, "?"))
    ),
    control(
        "iterates-installed",
        "installed",
        "exception",
        **_as_installed("contains_envelope"),
    )(reader_with(read=_iterate)),
    control(
        "drifted-flashinfer",
        "drift",
        blames="flashinfer 99",
        **_as_installed("no_max_heads"),
    )(reader_with()),
]

dedicated_widths_only = variant(
    "dedicated-widths-only",
    reads_once=True,
    logger=_LOGGER,
    **_as_installed("iterable_envelope"),
)(
    reader_with(
        fits=lambda served, heads, tokens, topk: (
            heads in (8, 16, 32, 64, 128) and reference.fits(served, heads, tokens, topk)
        )
    )
)


@variant("asks-the-table")
def asks_the_table(num_heads: int, topk: int) -> bool:
    """Knows nothing of tokens, caches nothing, and never iterates."""
    try:
        return (num_heads, topk) in _table_module()._DECODE_DSV4_DISPATCH
    except Exception:
        return False
