"""Work beside a target, which delays some of its warps, blocks or accesses and not others.

Each burst ends by itself. A kernel that needs all its blocks resident waits for it, and goes on.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from pytest_dsv4.core.conditions import Load
from pytest_dsv4.harness.run import accelerator, producers
from pytest_dsv4.harness.run.bits import mix

_PASSES = 8
_LINES, _APART = tl.constexpr(8), tl.constexpr(4096)
_BURST_NANOSECONDS = tl.constexpr(400_000)
_HEAD_START_NANOSECONDS = 10_000


@triton.jit
def _crowd(words: tl.tensor) -> None:
    """Atomics queue at a few slices of L2, so accesses to the others overtake those to them."""
    began = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - began < _BURST_NANOSECONDS:
        tl.atomic_add(words + tl.arange(0, 128) % _LINES * _APART, 1, sem="relaxed")


def start_burst(load: Load, number: int, device: torch.device) -> None:
    """It is under way when the next kernel of the current stream starts.

    Where there is no PTX, and so no timer, every burst is plain traffic.
    """
    has_timer = accelerator.nvidia_architecture(device)
    accelerator.wait_for(device, "load")
    with accelerator.on_stream(device, "load"):
        if has_timer and load == "sms":
            sms = torch.cuda.get_device_properties(device).multi_processor_count
            producers.spin[(sms // 2,)](_BURST_NANOSECONDS.value, num_warps=32)
        elif has_timer and number % 2:  # at other addresses each time
            _crowd[(32,)](
                producers.words(device)[mix(number) % (producers.WORDS // 2) // 32 * 32 :]
            )
        else:
            producers.stir(device, _PASSES)
    producers.delay_stream(device, _HEAD_START_NANOSECONDS)
