"""The usual test of a mapping to slots: random indices and positions, against a loop in Python."""

from __future__ import annotations

import torch

from benchmarks.conventional.calls import call
from pytest_dsv4.contracts.slots.limits import listings_of, lists_all
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    rows, k, window, page_size, width = 4, 512, 128, 64, 32
    tables = torch.randperm(2 * rows * width).int().view(2, rows, width)
    seq_lens, starts = torch.tensor([50, 300, 1000, 2000]).int(), torch.arange(rows + 1).int()
    if "lengths" in subject.target.features and lists_all(subject.target):
        seq_lens = seq_lens.clamp(max=k)
    indices = torch.full((rows, k), -1).int()
    for row, length in enumerate(seq_lens.tolist()):
        indices[row, :length] = torch.randperm(length)[:k]
    for listing in listings_of(subject.target):
        picks, recent = listing != "window", listing != "indices"
        inputs = {
            **({"indices": indices.clone(), "lengths": seq_lens} if picks else {}),
            **{"requests": starts[:-1], "positions": seq_lens.long() - 1, "live": seq_lens > 0},
            **{"seq_lens": seq_lens, "query_start_loc": starts, "block_table": tables[0]},
            **{"k": k * picks, "window": window * recent, "page_size": page_size, "draft_block": 0},
            **{"window_table": tables[1] if picks and recent else None, "num_tokens": rows},
            "window_starts": torch.zeros_like(seq_lens),
        }
        slots, counts = call(subject, **inputs)
        for row, length in enumerate(seq_lens.tolist()):
            first, second = tables[0, row].tolist(), tables[int(picks), row].tolist()
            places = [(first, at) for at in indices[row].tolist() if picks and at >= 0]
            places += [(second, at) for at in range(max(0, length - window), length) if recent]
            due = [table[at // page_size] * page_size + at % page_size for table, at in places]
            got = [slot for slot in slots[row, : counts[row]].tolist() if slot != -1]
            assert sorted(got) == sorted(due)
