"""Round trips in which one side has another idea of the format, and must be blamed."""

from __future__ import annotations

from pytest_dsv4.contracts.gather import controls as gather_controls
from pytest_dsv4.contracts.gather import reference as gather
from pytest_dsv4.contracts.gather import variants as gather_variants
from pytest_dsv4.contracts.mutants import chain_control
from pytest_dsv4.contracts.store import controls as store_controls
from pytest_dsv4.contracts.store import reference as store
from pytest_dsv4.contracts.store import variants as store_variants
from pytest_dsv4.core.pipelines import chain

_CLAUSE = "roundtrip.formats"
_WRITER, _READER = store_controls.odd_element_first, gather_controls.scales_read_beside_their_values

TRIPS = [
    chain_control("trip-writes-other-nibbles", _CLAUSE, (_WRITER, gather.gather), _WRITER),
    chain_control("trip-reads-other-scales", _CLAUSE, (store.store, _READER), _READER),
    chain(
        (store_variants.ties_to_zero, gather_variants.gather_on_dense_buffers), "variants/odd-trip"
    ),
]
