"""The formats, against each engine's own readers and tables of sizes."""

import runpy

import pytest
import torch

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import BESIDE, FORMATS
from pytest_dsv4.contracts.sizes import round_up

pytestmark = pytest.mark.release

IN_BOTH = {
    "v4",
    "v4-fnuz",
    "v4.1-whole",
    "v4.1-fp4-whole",
    "indexer-fp8",
    "indexer-fnuz",
    "indexer-mxfp4",
}
HELD_BY = {
    "vllm-0.35.0": IN_BOTH | {"indexer-fp8-ue8m0"},
    "sglang-1.0.1": IN_BOTH | {"v4.1-split", "v4.1-fp4-split"},
}
LAYOUTS = {
    "v4": "V4",
    "v4.1-split": "V41",
    "v4.1-whole": "V41_NEW",
    "v4.1-fp4-split": "V41_FP4",
    "v4.1-fp4-whole": "V41_FP4_NEW",
}


@pytest.fixture
def kv_layout(release):
    folder = release("sglang-1.0.1").folder
    return runpy.run_path(folder / "sglang/kernels/ops/attention/dsv4/kv_layout.py")


@pytest.mark.parametrize("name", HELD_BY)
def test_an_engines_readers_find_the_same_values_in_random_bytes(release, name):
    found = release(name).script("read_formats.py", name.partition("-")[0])
    assert [(format, reader) for format, reader, agrees in found if not agrees] == []
    assert {format for format, _, _ in found} == HELD_BY[name]


def test_only_one_format_is_no_engines():
    assert FORMATS.keys() - set().union(*HELD_BY.values()) == {"v4-whole"}


def test_only_one_of_sglangs_layouts_has_no_format(kv_layout):
    assert kv_layout["KVLayout"].__members__.keys() - {*LAYOUTS.values()} == {"UNIFORM_FP8"}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("size", [2, 64, 256])
def test_sizes_and_places_are_sglangs(kv_layout, name, size):
    ours, theirs = FORMATS[name], kv_layout["KVLayout"][LAYOUTS[name]]
    assert (ours.value_bytes, ours.scale_bytes) == (theirs.data_bytes, theirs.scale_bytes)
    assert (ours.group, ours.is_fp4) == (theirs.tile_size, theirs.is_fp4)
    assert round_up(size * ours.record_bytes, ours.stride_unit) == theirs.page_bytes(size)

    offsets = torch.arange(size * ours.record_bytes).view(1, size, -1)
    value_stride, first_scale, scale_stride = theirs.row_addressing(size)
    place = torch.arange(size)[:, None]
    values = place * value_stride + torch.arange(theirs.data_bytes)
    scales = first_scale + place * scale_stride + torch.arange(theirs.scale_bytes)
    assert records.records_in(offsets, ours).equal(torch.cat((values, scales), 1))
    assert records.in_pages(torch.cat((values, scales), 1), ours, size).equal(offsets)


def test_the_pairs_of_caches_are_sglangs(kv_layout):
    layouts, is_valid = kv_layout["KVLayout"], kv_layout["is_valid_kv_layout_pair"]
    for window, beside in BESIDE.items():
        valid = {n for n in LAYOUTS if is_valid(layouts[LAYOUTS[window]], layouts[LAYOUTS[n]])}
        assert valid == {*beside}
