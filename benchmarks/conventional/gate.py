"""The conventional test of `gate`."""

from __future__ import annotations

from benchmarks.conventional.calls import call
from pytest_dsv4.core.records import Backend
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    def answer(enabled: bool, backend: Backend) -> object:
        try:
            return bool(call(subject, enabled=enabled, backends=[backend], max_query_len=4))
        except Exception as problem:
            return type(problem.__cause__)

    assert answer(True, Backend("able")) is True
    assert answer(False, Backend("able")) is False
    assert answer(True, Backend("no_lengths", device_query_lengths=False)) is ValueError
    assert answer(True, Backend("no_graphs", graph_support="NEVER")) is ValueError
