"""The one word in which a screen, a fast kernel that can only pass things, says that it did not."""

from __future__ import annotations

import functools

import torch


class Doubts:
    def __init__(self, device: torch.device) -> None:
        self.flag = torch.zeros(1, dtype=torch.int32, device=device)

    @staticmethod
    @functools.cache
    def on(device: torch.device) -> Doubts:
        return Doubts(device)

    def raised(self) -> bool:
        """Since this was last asked. Waits for the device."""
        if raised := bool(self.flag):
            self.flag.zero_()
        return raised
