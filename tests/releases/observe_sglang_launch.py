"""Prints, as JSON, the three PDL switches of SGLang's Triton router as SM103, at 8 and 9 rows."""

import json
import os
import sys

import torch


def main(device):
    if device.type == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        from pytest_dsv4.harness.cpu import interpreter

        interpreter.repair()
    from pytest_dsv4.adapters.sglang.router import launch
    from pytest_dsv4.contracts.launch.recording import observed

    seen = {}
    for rows in (8, 9):
        logits = torch.zeros(rows, 384, device=device)
        with observed(device) as seen[rows]:
            launch(103, logits, logits[0], 6, "sqrtsoftplus")
    print(json.dumps(seen))


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
