"""Judges top-k results where they lie, many calls at a time, with nothing of the suite."""

import torch

UNWRITTEN = -12345
NOWHERE = 2**30


class Judge:
    def __init__(self, windows, k, page_table=None, page_size=0):
        """`windows` holds, for each row, the scores that it selects from."""
        self.page_table, self.page_size = page_table, page_size
        device = windows[0].device
        self.counts = torch.tensor([[len(window)] for window in windows], device=device)
        shape = (len(windows), max(k, *map(len, windows)))
        self.scores = torch.full(shape, -torch.inf, device=device)
        for row, window in zip(self.scores, windows, strict=True):
            row[: len(window)] = window
        self.best = self.scores.topk(k).values
        self.due = torch.arange(k, device=device) < self.counts
        self.ordered = ~self.scores.isnan().any(1, keepdim=True)

    def fault(self, results):
        """What is wrong with the first wrong row of `results` [calls, rows, k], or None."""
        faults = self.faults(results)
        if not (wrong := torch.stack(list(faults.values()), -1).nonzero().tolist()):
            return None
        _, row, which = wrong[0]
        return f"row {row}: {list(faults)[which]}"

    def faults(self, results):
        picks = self.indices(results.long())
        taken, in_order = picks != -1, picks.sort().values
        scores = self.scores.expand(len(picks), -1, -1)
        got = scores.gather(2, picks.clamp(0, scores.shape[2] - 1)).masked_fill(~taken, -torch.inf)
        by_slot = {
            "slots unwritten": results == UNWRITTEN,
            "index out of range": taken & ((picks < 0) | (picks >= self.counts)),
            "index repeated": (in_order.diff() == 0) & (in_order[..., 1:] != -1),
            "slots left empty": self.ordered & self.due & ~taken,
            "wrong set": self.ordered & (got.sort(descending=True).values != self.best),
        }
        return {name: slots.any(2) for name, slots in by_slot.items()}

    def indices(self, results):
        """Undoes the page table. A place on no page of the row is out of range."""
        if self.page_table is None:
            return results
        pages, positions = self.page_table.long().sort()
        wanted = (results // self.page_size).transpose(0, 1).flatten(1).contiguous()
        found = torch.searchsorted(pages, wanted).clamp(max=pages.shape[1] - 1)
        position = positions.gather(1, found).masked_fill(pages.gather(1, found) != wanted, NOWHERE)
        position = position.view(len(pages), len(results), -1).transpose(0, 1)
        return torch.where(results == -1, -1, position * self.page_size + results % self.page_size)
