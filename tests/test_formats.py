"""The cache formats: records against torch's own small floats, and the references' steps."""

import pytest
import torch
import triton
import triton.language as tl

from pytest_dsv4.contracts import paging, quantising, records, stored
from pytest_dsv4.contracts.formats import E2M1, E4M3, FNUZ, FORMATS
from pytest_dsv4.contracts.intervals import Interval
from pytest_dsv4.contracts.pools import JUNK
from pytest_dsv4.harness.run.subject import repaired_interpreter

CPU = torch.device("cpu")
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def rows_of(format):
    """In bf16, of every size, with a row of zeros."""
    noise = torch.randn(32, format.width, generator=torch.Generator().manual_seed(0))
    rows = (noise * 2.0 ** torch.arange(-22, 10)[:, None]).bfloat16()
    return rows.index_fill_(0, torch.tensor([3]), 0)


def faults(held, format, rows):
    seen = quantising.judged(held, format, Interval.around(rows))
    return {
        name for name in ("not_finite", "too_coarse", "not_nearest") if getattr(seen, name).any()
    }


def test_sizes():
    sizes = [FORMATS[n].record_bytes for n in ("v4", "v4.1-whole", "v4.1-fp4-split", "indexer-fp8")]
    assert [*sizes, FORMATS["indexer-mxfp4"].record_bytes] == [584, 528, 288, 132, 68]


@pytest.mark.parametrize(
    ("kind", "dtype"), [(E4M3, torch.float8_e4m3fn), (FNUZ, torch.float8_e4m3fnuz)]
)
def test_fp8_is_torchs(kind, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    due = codes.view(dtype).double()
    torch.testing.assert_close(records.value_of(codes, kind), due, rtol=0, atol=0, equal_nan=True)
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    every = every[every.abs() <= kind.largest]
    assert records.code_of(every, kind).equal(every.to(dtype).view(torch.uint8).long())


def test_fp4_rounds_ties_to_even():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -5])
    rounded = records.value_of(records.code_of(ties, E2M1), E2M1)
    assert rounded.tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -4]


@each_format
def test_ordinary_records_are_exact_in_bf16_and_junk_is_not_small(format):
    held = paging.ordinary_records(format, 8, 1, CPU)
    values = records.decode(held, format)
    assert values.equal(values.bfloat16().double())
    assert 1 < values.abs().max() <= 4
    assert records.records_in(records.in_pages(held, format, 4), format).equal(held)
    assert records.decode(torch.full_like(held, JUNK), format).abs().min() >= 2
    assert records.decode(held[:0], format).shape == (0, format.width)


@each_format
def test_a_step_off_or_a_coarser_scale_is_no_quantisation(format):
    rows = rows_of(format)
    held = quantising.canonical(rows, format)
    assert faults(held, format, rows) == set()
    off = held.clone()
    off[24, 0] ^= 2
    assert faults(off, format, rows) == {"not_nearest"}
    scales = records.scales_of(held[24:25], format) * 4
    elements = rows[24:25, : format.quantised] / scales.repeat_interleave(format.group, 1)
    codes = records.code_of(elements, format.element)
    coarse = records.pack(format, codes, scales, rows[24:25, format.quantised :])
    assert faults(coarse, format, rows[24:25]) == {"too_coarse"}


@triton.jit
def there_and_back(rows, cache, out, page_size, stride, FORMAT: tl.constexpr):
    slot, column = tl.program_id(0), tl.arange(0, FORMAT.width)
    values, scales = stored.locate(slot // page_size, slot % page_size, page_size, stride, FORMAT)
    row = tl.load(rows + slot * FORMAT.width + column).to(tl.float32)
    stored.store_record(cache + values, cache + scales, row, FORMAT)
    tl.debug_barrier()
    back = stored.load_record(cache + values, cache + scales, column, slot >= 0, FORMAT)
    tl.store(out + slot * FORMAT.width + column, back)


@each_format
def test_the_references_steps_write_and_read_the_canonical_bytes(format):
    repaired_interpreter()
    rows, cache = rows_of(format)[1::2].clone(), torch.zeros(4, 4, format.record_bytes).byte()
    out = torch.empty(rows.shape)
    there_and_back[(16,)](rows, cache, out, 4, cache.stride(0), format)
    assert records.records_in(cache, format).equal(quantising.canonical(rows, format))
    assert out.double().equal(records.decode(records.records_in(cache, format), format))


def test_a_table_shares_only_its_first_pages():
    table = paging.block_table([3, 0, 4], 5, 6, 0, CPU, shared=1)
    assert (table >= 0).sum(1).tolist() == [3, 0, 4]
    assert table[0, 0] == table[2, 0]
    assert sorted({*table[table >= 0].tolist()}) == list(range(6))
