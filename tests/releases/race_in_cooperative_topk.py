"""Calls vLLM's `cooperative_topk` again and again on one batch, with nothing of the suite.

Prints, as JSON, how many calls took the wrong scores, and how many were made, beside each load.
"""

import json
import time

import torch
import triton
import triton.language as tl
from confirm_topk import vllm_operator

ROWS, WIDTH, K = 64, 131_072, 512
CALLS, SECONDS = 64, 6


@triton.jit
def crowd(words):
    began = tl.extra.cuda.globaltimer()
    while tl.extra.cuda.globaltimer() - began < 400_000:
        tl.atomic_add(words + tl.arange(0, 128) % 8 * 4096, 1, sem="relaxed")


def main():
    torch.manual_seed(0)
    scores = torch.randn(ROWS, WIDTH, device="cuda")
    lengths = torch.full((ROWS,), WIDTH, dtype=torch.int32, device="cuda")
    outs, words = lengths.new_empty(CALLS, ROWS, K), lengths.new_zeros(2**24)
    workspace = torch.zeros(2**20, dtype=torch.uint8, device="cuda")
    due = scores.topk(K).values
    loads = {
        "nothing": lambda call: None,
        "traffic": lambda call: [words.add_(1) for _ in range(8)],
        "atomics": lambda call: crowd[(32,)](words[call * 7919 % 2**18 * 32 :]),
    }
    found, other = {}, torch.cuda.Stream()
    for name, load in loads.items():
        wrong, made, deadline = 0, 0, time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            torch.cuda._sleep(5_000_000)  # the host gets ahead, so each call meets its load
            for call, out in enumerate(outs.fill_(0)):
                workspace.zero_()
                other.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(other):
                    load(made + call)
                torch.cuda._sleep(20_000)
                vllm_operator("cooperative_topk")(scores, lengths, out, workspace, K, WIDTH)
                torch.cuda.current_stream().wait_stream(other)
            taken = scores.expand(CALLS, -1, -1).gather(2, outs.long().clamp(0, WIDTH - 1))
            wrong += int((taken.sort(descending=True).values != due).flatten(1).any(1).sum())
            made += CALLS
        found[name] = [wrong, made]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
