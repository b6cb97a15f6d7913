"""Compares what a target produced for one step with what each token should see."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from pytest_dsv4.contracts.metadata.cases import Batch
from pytest_dsv4.contracts.metadata.limits import limits_of, takes_ragged
from pytest_dsv4.contracts.metadata.tokens import Token, tokens_of
from pytest_dsv4.contracts.oracles import Call, Judged
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.pictures import Picture, series
from pytest_dsv4.harness.run.bits import first_true, send


def judge(call: Call) -> Produced:
    batch = call.case.steps[call.step]
    return Produced(
        batch=batch,
        tokens=tokens_of(batch, call.case.compress_ratio),
        least_context=limits_of(call.target).least_context,
        context_lens=call.outputs["context_lens"].flatten().tolist(),
        given_table=call.inputs.get("block_table"),
        table=call.outputs.get("table"),
        per_request_table=not takes_ragged(call.target),
        when=call.when,
        block_size=call.case.block_size,
    )


@dataclass
class Produced(Judged):
    batch: Batch
    tokens: list[Token]
    least_context: int
    context_lens: list[int]
    given_table: Tensor | None
    table: Tensor | None
    per_request_table: bool
    """Whether the table may have one row for each request."""
    when: str
    block_size: int

    def expect_right(self) -> None:
        self._expect_contexts()
        if self.given_table is not None:
            self._expect_table(self.given_table)

    expect_exact = expect_right

    def expect_same_bits(self, other: Judged, how: str, rows: slice = slice(None)) -> None:
        """Of two right results, only the bits that are free can differ."""
        self.expect_right()

    def _expect_contexts(self) -> None:
        due = [token.context for token in self.tokens]
        if len(self.context_lens) != len(due):
            self._fail("shape", f"{len(self.context_lens)} context lengths for {len(due)} tokens")
        wrong = {
            index: got
            for index, got in enumerate(self.context_lens)
            if got not in (due[index], max(due[index], self.least_context))
        }
        if wrong:
            # An unclamped length is the fault that is often known, and must hide no other.
            index = min(wrong, key=lambda index: wrong[index] < 0)
            near = slice(max(0, index - 4), index + 8)
            self._fail(
                "negative-length" if wrong[index] < 0 else "length",
                f"{self._name(index)} sees {wrong[index]}, not {due[index]}; from token "
                f"{near.start}: got {self.context_lens[near]}, right is {due[near]}",
            )

    def live_tokens(self) -> list[tuple[int, int, int]]:
        """Each one's index, its request, and the blocks that this occupies."""
        lengths, queries = self.batch.lengths, self.batch.queries
        return [
            (index, token.request, units_for(lengths[token.request], self.block_size))
            for index, token in enumerate(self.tokens)
            if token.request is not None and lengths[token.request] >= queries[token.request]
        ]

    def _expect_table(self, given: Tensor) -> None:
        """Only the blocks that a live request occupies are defined."""
        lengths, live = self.batch.lengths, self.live_tokens()
        if not live:
            return
        table = self.table
        if table is None:
            self._fail("no-table", "it takes a block table, but returned none")
        indices, requests, blocks = send(live, given.device).unbind(1)
        used = max(count for _, _, count in live)
        per_token = table.dim() == 2 and len(table) == len(self.tokens)
        per_request = table.dim() == 2 and len(table) == len(lengths) and self.per_request_table
        if not (per_token or per_request) or table.shape[1] < used:
            self._fail(
                "table-shape",
                f"the block table has shape {tuple(table.shape)}, for {len(self.tokens)} tokens",
            )
        got, due = table[indices if per_token else requests, :used], given[requests, :used]
        wrong = (got != due) & (torch.arange(used, device=given.device) < blocks[:, None])
        if wrong.any():
            row, column = divmod(first_true(wrong), used)
            self._fail(
                "block",
                f"{self._name(live[row][0])} has block {got[row, column]} in column {column}, "
                f"where its request has {due[row, column]}",
            )

    def _name(self, index: int) -> str:
        request, place, _ = self.tokens[index]
        owner = "padding" if request is None else f"request {request}, place {place}"
        return f"token {index} ({owner})"

    def _fail(self, symptom: str, seen: str) -> NoReturn:
        violation = Violation("wrong", self.when + seen, symptom)
        due, got = [token.context for token in self.tokens], self.context_lens
        wrong = [at for at, context in enumerate(got) if [context] != due[at : at + 1]]
        drawn = (
            series("due", "right", range(len(due)), due),
            series("returned, where it differs", "wrong", wrong, (got[at] for at in wrong)),
        )
        violation.pictures = (Picture("The batch", "token", "context length", drawn),)
        raise violation
