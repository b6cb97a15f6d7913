"""Which GPU is here, for the kernels that an engine builds or chooses for only some."""

from __future__ import annotations

import torch

MAJOR = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else None


def only_on(*majors: int) -> str | None:
    """The keyword `unavailable`. With no GPU at all, `devices` says so."""
    families = " and ".join(f"SM{major}x" for major in majors)
    return None if MAJOR in (None, *majors) else f"the target runs only on {families}"
