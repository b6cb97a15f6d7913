"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants, paging, records, stored
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.gather import reference
from pytest_dsv4.contracts.gather.reference import gather

control = functools.partial(mutants.control, "gather", of=gather)
variant = functools.partial(mutants.variant, "gather", of=gather)
on_v4 = functools.partial(control, formats="v4")


def in_torch(cache: Tensor, format: FormatName, table: Tensor, tokens: Tensor) -> Tensor:
    """These tokens of each request, in float64. It is quick at any size, and copies the cache."""
    slots = paging.slots_at(table, tokens, cache.shape[1]).clamp(0, cache[..., 0].numel() - 1)
    return records.decode(records.records_in(cache, FORMATS[format])[slots], FORMATS[format])


def through(
    cache: Tensor, format: FormatName, table: Tensor, lengths: Tensor, out: Tensor, tokens: Tensor
) -> None:
    """Row j of each request takes token `tokens[j]`."""
    live = torch.arange(out.shape[1], device=out.device) < lengths[:, None]
    rows = in_torch(cache, format, table, tokens.where(live, 0))
    out.copy_(rows.to(out.dtype).where(live[:, :, None], out))


# Faults in a record's layout


@control("scales-read-beside-their-values", "formats", step="locate")
@triton.jit
def scales_read_beside_their_values(
    page: tl.tensor, place: tl.tensor, page_size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Right for a page of one token, and for the formats whose records are whole."""
    values = page.to(tl.int64) * stride + place * FORMAT.record_bytes
    return values, values + FORMAT.value_bytes


@control("gathers-from-the-storages-start", "formats")
def gathers_from_the_storages_start(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    """Its view of the cache drops the storage offset, and so is of another layer."""
    gather(cache.as_strided(cache.shape, cache.stride(), 0), "v4", block_table, lengths, out)


@control("gathers-fnuz-as-e4m3", "formats")
def gathers_fnuz_as_e4m3(
    cache: Tensor, format: FormatName, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    """Wrong in only one of all the formats."""
    gather(cache, "v4" if format == "v4-fnuz" else format, block_table, lengths, out)


@control("gathers-the-high-nibble-first", "formats", step="load_record")
@triton.jit
def gathers_the_high_nibble_first(
    values: tl.tensor, scales: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    return stored.load_record(values, scales, column ^ 1 if FORMAT.is_fp4 else column, live, FORMAT)


# Faults in decoding


@on_v4("subnormal-codes-read-as-zero", "codes", step="load_record")
@triton.jit
def subnormal_codes_read_as_zero(
    values: tl.tensor, scales: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    is_tiny = (tl.load(values + column, live, 0) & 120 == 0) & (column < FORMAT.quantised)
    return tl.where(is_tiny, 0, stored.load_record(values, scales, column, live, FORMAT))


@control("scales-kept-in-bf16", "codes", formats="indexer-fp8", step="load_record")
@triton.jit
def scales_kept_in_bf16(
    values: tl.tensor, scales: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Right for powers of two."""
    factors = stored.load_scales(scales, column // FORMAT.group, live, FORMAT).to(tl.bfloat16)
    return stored.load_elements(values, column, live, FORMAT) * factors.to(tl.float32)


@on_v4("bias-folded-into-the-scale", "extreme-scales", step="load_record")
@triton.jit
def bias_folded_into_the_scale(
    values: tl.tensor, scales: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Takes a code's bits for an fp16, which is 256 times too small. The scale can overflow."""
    scaled = live & (column < FORMAT.quantised)
    factors = stored.load_scales(scales, column // FORMAT.group, scaled, FORMAT).to(tl.float32)
    rows = stored.load_elements(values, column, scaled, FORMAT) / 256 * (factors * 256)
    return tl.where(scaled, rows, stored.load_record(values, scales, column, live, FORMAT))


@on_v4("least-scale-is-zero", "subnormals", step="load_record")
@triton.jit
def least_scale_is_zero(
    values: tl.tensor, scales: tl.tensor, column: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """As when its byte is shifted into a float's exponent."""
    held = tl.load(scales + column // FORMAT.group, live & (column < FORMAT.quantised), 1)
    return tl.where(held == 0, 0, stored.load_record(values, scales, column, live, FORMAT))


@on_v4("nan-read-as-480", "nan-codes", step="with_nan")
@triton.jit
def nan_read_as_480(
    decoded: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    return decoded


# Faults in which tokens are taken


@control("gathers-whole-fours", "lengths")
def gathers_whole_fours(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Of a request that has more than one group of four, it forgets the remainder."""
    gather(cache, "v4", block_table, lengths.where(lengths < 8, lengths // 4 * 4), out)


@control("stops-at-an-empty-request", "empty-requests")
def stops_at_an_empty_request(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    gather(cache, "v4", block_table, lengths * (lengths > 0).cumprod(0).int(), out)


@control("gathers-at-least-one-token", "empty-requests", "stray-write")
def gathers_at_least_one_token(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    gather(cache, "v4", block_table, lengths.clamp(min=1), out)


@on_v4("one-page-for-each-tile", "pages", step="page_of")
@triton.jit
def one_page_for_each_tile(table: tl.tensor, entry: tl.tensor, live: tl.tensor) -> tl.tensor:
    return reference.page_of(table, tl.zeros_like(entry) + tl.min(entry), live)


@control("gathers-pages-of-32-as-64", "pages")
def gathers_pages_of_32_as_64(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    entries = torch.arange(block_table.shape[1], device=out.device) // (1 + (cache.shape[1] == 32))
    through(cache, "v4", block_table[:, entries], lengths, out, _rows_of(out))


def _rows_of(out: Tensor) -> Tensor:
    return torch.arange(out.shape[1], device=out.device)


@control("a-page-has-one-owner", "shared-pages")
def a_page_has_one_owner(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Works page by page, and so serves only the first request that starts in each."""
    firsts = block_table[:, 0].where(lengths > 0, -1)
    taken = (firsts[:, None] == firsts).tril(-1).any(1)
    gather(cache, "v4", block_table, lengths.masked_fill(taken, 0), out)


@on_v4("window-starts-with-its-page", "last-tokens", step="first_token")
@triton.jit
def window_starts_with_its_page(
    length: tl.tensor, count: tl.tensor, page_size: tl.tensor
) -> tl.tensor:
    return (length - count) // page_size * page_size


@on_v4("window-start-in-16-bits", "long-context", step="first_token")
@triton.jit
def window_start_in_16_bits(length: tl.tensor, count: tl.tensor, page_size: tl.tensor) -> tl.tensor:
    return (length - count) & 0xFFFF


@control("counts-a-tables-pages", "wild-entries")
def counts_a_tables_pages(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Leaves out a request whose row of the table names a page that does not exist."""
    sound = ((block_table >= 0) & (block_table < len(cache))).all(1)
    gather(cache, "v4", block_table, lengths * sound, out)


@control("room-for-4096-tokens", "long-requests")
def room_for_4096_tokens(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    through(cache, "v4", block_table, lengths, out[:, :4096], _rows_of(out)[:4096])


@control("gathers-16-requests", "many-requests")
def gathers_16_requests(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    through(cache, "v4", block_table[:16], lengths[:16], out[:16], _rows_of(out))


# Faults in addresses


@control("gathers-from-dense-pages", "page-stride")
def gathers_from_dense_pages(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    dense = cache.as_strided(cache.shape, (cache[0].numel(), *cache.stride()[1:]))
    gather(dense, "v4", block_table, lengths, out)


@on_v4("gather-wraps-at-2-gib", "huge-offsets", step="locate")
@triton.jit
def gather_wraps_at_2_gib(
    page: tl.tensor, place: tl.tensor, page_size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """It drops the sign too, so that it stays inside the cache."""
    values, scales = stored.locate(page, place, page_size, stride, FORMAT)
    return values & 0x7FFFFFFF, scales & 0x7FFFFFFF


@on_v4("gather-wraps-at-4-gib", "huge-offsets", step="locate")
@triton.jit
def gather_wraps_at_4_gib(
    page: tl.tensor, place: tl.tensor, page_size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    values, scales = stored.locate(page, place, page_size, stride, FORMAT)
    return values - (values >> 32 << 32), scales - (scales >> 32 << 32)


@on_v4("workspace-offset-wraps", "huge-workspace", "wrong", "stray-write", step="store_rows")
@triton.jit
def workspace_offset_wraps(
    out: tl.tensor, start: tl.tensor, at: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> None:
    reference.store_rows(out, start & 0x7FFFFFFF, at, rows, live)


@on_v4("unsigned-workspace-offset", "unsigned-offsets", "wrong", "stray-write", step="store_rows")
@triton.jit
def unsigned_workspace_offset(
    out: tl.tensor, start: tl.tensor, at: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> None:
    reference.store_rows(out, start - (start >> 32 << 32), at, rows, live)


@control("ignores-the-offset", "offset", "stray-write")
def ignores_the_offset(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor, offset: int
) -> None:
    gather(cache, "v4", block_table, lengths, out)


@control("gathers-into-a-dense-out", "out-slice", "stray-write", "wrong")
def gathers_into_a_dense_out(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    dense = out.as_strided(out.shape, (out[0].numel(), *out.stride()[1:]))
    gather(cache, "v4", block_table, lengths, dense)


@control("table-width-for-its-stride", "strides")
def table_width_for_its_stride(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    dense = block_table.as_strided(block_table.shape, (block_table.shape[1], 1))
    gather(cache, "v4", dense, lengths, out)


@control("clears-the-other-rows", "writes-only-its-rows", "stray-write")
def clears_the_other_rows(cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
    gather(cache, "v4", block_table, lengths, out.zero_())


# Faults that show with no work, from call to call, on a busy stream, or in a graph


@control("shares-workers-among-no-requests", "no-requests", "exception")
def shares_workers_among_no_requests(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    gather(cache, "v4", block_table.view(len(lengths), -1), lengths, out)


@control("keeps-the-first-table", "reused-buffers")
class KeepsTheFirstTable:
    """Takes a table for the same while its address is."""

    def __init__(self) -> None:
        self._tables: dict[int, Tensor] = {}

    def __call__(self, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        table = self._tables.setdefault(block_table.data_ptr(), block_table.clone())
        gather(cache, "v4", table, lengths, out)


@control("gather-grid-frozen-at-capture", "graph-replay")
class GridFrozenAtCapture:
    def plan(self, lengths: Tensor) -> None:
        self._longest = max(lengths.tolist(), default=0)

    def __call__(self, cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor) -> None:
        gather(cache, "v4", block_table, lengths.clamp(max=self._longest), out)


@control("gathers-on-the-default-stream", "current-stream", "wrong", "stray-write", devices="cuda")
def gathers_on_the_default_stream(
    cache: Tensor, block_table: Tensor, lengths: Tensor, out: Tensor
) -> None:
    with torch.cuda.stream(torch.cuda.default_stream()):
        gather(cache, "v4", block_table, lengths, out)


MEMORY_FAULTS = memory_faults.controls_of(gather, "block_table")
