"""What each token of a batch should see, in plain integers."""

from __future__ import annotations

from typing import NamedTuple

from pytest_dsv4.contracts.metadata.cases import Batch


class Token(NamedTuple):
    request: int | None
    """None for a token that only pads the batch."""
    place: int
    context: int


def tokens_of(batch: Batch, ratio: int) -> list[Token]:
    tokens = [
        Token(request, j, max(0, (length - query + j + 1) // ratio))
        for request, (length, query) in enumerate(zip(batch.lengths, batch.queries, strict=True))
        for j in range(query)
    ]
    return tokens + [Token(None, 0, 0)] * (batch.num_tokens - len(tokens))
