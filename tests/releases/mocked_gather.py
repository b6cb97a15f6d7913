"""Calls one of vLLM's GPU gathers on a CPU, and prints as JSON what reaches its kernel."""

import json
import sys
import types
from unittest import mock

import vllm_calls

# isort: split
import torch

from pytest_dsv4.adapters.vllm import gather

KERNEL = "vllm.models.deepseek_v4.nvidia.ops.dequant_gather_k_cutedsl"


def inputs(record, width):
    return {
        "cache": torch.zeros(3, 64, record, dtype=torch.uint8),
        "block_table": vllm_calls.ints(2, 8),
        "lengths": torch.tensor([5, 2], dtype=torch.int32),
        "out": torch.zeros(2, 9, width, dtype=torch.bfloat16),
    }


def indexer():
    operator = "_C_cache_ops::cp_gather_indexer_k_quant_cache"
    calls = vllm_calls.register("_C_stable_libtorch", operator, given := inputs(68, 128))
    gather.Indexer()(format="indexer-mxfp4", **given)
    return calls


def cutedsl():
    """The release's own wrappers run, as far as the kernel's launcher."""
    launcher = mock.Mock()
    sys.modules[KERNEL] = types.SimpleNamespace(_DEQUANT_GATHER_K_CACHE_CUTEDSL_KERNEL=launcher)
    found = []
    with mock.patch("vllm.utils.import_utils.has_cutedsl", return_value=True):
        for target, record in ((gather.cutedsl, 584), (gather.v41_cutedsl, 528)):
            given = {**inputs(record, 512), "gather_lengths": vllm_calls.ints(2)}
            target(**given, offset=4)
            names = {id(tensor): name for name, tensor in given.items()}
            found.append({k: names.get(id(v), v) for k, v in launcher.call_args.kwargs.items()})
    return found


if __name__ == "__main__":
    print(json.dumps({"indexer": indexer, "cutedsl": cutedsl}[sys.argv[1]]()))
