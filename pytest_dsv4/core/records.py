"""The records that targets are given, or return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import torch


GraphSupport = Literal["ALWAYS", "UNIFORM_BATCH", "UNIFORM_SINGLE_TOKEN_DECODE", "NEVER"]


@dataclass(frozen=True)
class Backend:
    """What one attention backend says of itself."""

    name: str
    device_query_lengths: bool = True
    graph_support: GraphSupport = "ALWAYS"
    bound: int | None = None
    """The longest query of a ragged batch that its graphs can replay, below `ALWAYS`."""


class Launch(NamedTuple):
    """How one kernel was launched."""

    pdl: bool
    """With the attribute that lets it start before the kernel ahead of it ends."""
    waits: bool
    signals: bool
    """It lets its own dependents start early."""


class DecodeMetadata(NamedTuple):
    """What a metadata target returns when it has more than context lengths."""

    context_lens: torch.Tensor
    """`num_tokens` integers, in any shape."""
    block_table: torch.Tensor | None = None
    """One row for each token. A target that takes no ragged batch may give one for each request."""
