"""What the modes that watch torch's operators share."""

from __future__ import annotations

import sys

from torch.utils._python_dispatch import TorchDispatchMode

ALLOCATORS = frozenset(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"))


class OperatorMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch would import its compiler, which takes seconds, only to turn it off here."""
        return "torch._dynamo" in sys.modules
