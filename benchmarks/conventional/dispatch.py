"""The conventional test of `dispatch`."""

from __future__ import annotations

import itertools

from benchmarks.conventional.calls import call
from pytest_dsv4.contracts.dispatch import stubs
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    """Against the one FlashInfer that an engine pins."""
    with stubs.flashinfer_from(stubs.folder_of("pair_table")):
        for heads, tokens, topk in itertools.product((16, 24, 64), (1, 128), (512, 2048)):
            native = call(subject, num_heads=heads, num_tokens=tokens, topk=topk)
            assert bool(native) == (heads != 24 and tokens == 1 and topk == 512)
