"""The command line of the `confirm_*.py` scripts: a target's name, then files of input tensors.

Prints, as JSON, what is wrong on each file, or null.
"""

import json
import sys
from pathlib import Path

import torch


def main(first_fault):
    target, *files = sys.argv[1:]
    found = {}
    for file in map(Path, files):
        try:
            found[file.stem] = first_fault(target, torch.load(file))
        except RuntimeError as problem:
            if "CUDA error" not in str(problem):
                raise
            found[file.stem] = str(problem).splitlines()[0]
            break  # CUDA may be lost to this process
    print(json.dumps(found))
