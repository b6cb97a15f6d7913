"""A round trip: steps that fill a cache, and requests that read all of it after each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_dsv4.contracts.gather.cases import GatherCase
from pytest_dsv4.contracts.store.cases import StoreCase
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.validation import require


@dataclass(frozen=True)
class RoundtripCase:
    store: StoreCase
    gather: GatherCase
    """Its first step gives the requests. The cache's contents come from the store."""

    def __post_init__(self) -> None:
        written, read = self.store.pool, self.gather.pool
        stride = max(written.page_stride, read.page_stride)
        same = replace(written, page_stride=stride) == replace(read, page_stride=stride)
        require(same, "the store and the gather must share a format and their pages")

    def picture(self) -> Picture:
        return self.store.picture()

    def describe(self) -> str:
        return f"{self.store.describe()}\nthen gather: {self.gather.describe().splitlines()[0]}"
