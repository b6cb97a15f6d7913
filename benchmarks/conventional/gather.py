"""The peer for `detection` on the gather: quantised normal values, a few lengths, a tolerance."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import call
from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.gather.limits import formats_of, limits_of
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    target = subject.target
    size, windows = limits_of(target).page_sizes[0], {"gather_lengths" in target.features, False}
    for name, windowed in itertools.product(formats_of(target), windows):
        format, lengths = FORMATS[name], torch.tensor([80, 7], dtype=torch.int32)
        counts, width = lengths.clamp(max=32) if windowed else lengths, 80 // size + 1
        keys = torch.randn(2 * width * size, format.width).bfloat16()
        groups = keys[:, : format.quantised].float().reshape(len(keys), format.groups, -1)
        scales = (groups.abs().amax(2) / format.element.filled_to).log2().ceil().exp2()
        codes = records.code_of((groups / scales[:, :, None]).flatten(1), format.element)
        held = records.pack(format, codes, scales, keys[:, format.quantised :])
        table, out = (
            torch.randperm(2 * width).int().view(2, -1),
            keys.new_zeros(2, 80, format.width),
        )
        out = out.float() if format.scale == "fp32" else out
        given: dict[str, object] = {
            "cache": records.in_pages(held, format, size),
            "format": name,
            "offset": 0,
        }
        given["gather_lengths"] = counts if windowed else None
        call(subject, block_table=table, lengths=lengths, out=out, **given)
        pages = records.decode(held, format).view(-1, size, format.width)
        for rows, row, length, count in zip(out, table, lengths, counts, strict=True):
            due = pages[row].flatten(0, 1)[length - count : length]
            assert_close(rows[:count].double(), due, rtol=1e-2, atol=1e-2)
