"""The two references, in every format."""

from pytest_dsv4.contracts.gather import reference as gather
from pytest_dsv4.contracts.store import reference as store
from pytest_dsv4.core.pipelines import pipeline

trip = pipeline(store.store, gather.gather, name="reference/roundtrip")
