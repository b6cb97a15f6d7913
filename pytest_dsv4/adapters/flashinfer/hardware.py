"""The keywords of a kernel that only some GPUs can run."""

from __future__ import annotations

import torch


def only_on(*majors: int, lacking: str | None = None) -> dict[str, object]:
    """`lacking` is the release's own reason to be unavailable, which goes first."""
    fits = not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] in majors
    elsewhere = None if fits else "it runs only on " + " and ".join(f"SM{n}x" for n in majors)
    return {"devices": "cuda", "unavailable": lacking or elsewhere}
