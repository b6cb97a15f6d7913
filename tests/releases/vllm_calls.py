"""Calls one of vLLM's GPU targets on a CPU, and prints as JSON what reaches its operator.

The operator is registered under the schema in the release's own library, and only takes notes.
A tensor is described by the input whose memory it shares, and by its shape.
"""

import inspect
import json
import os
import re
import sys
import types

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch

from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.harness.process import loading


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def pages(size):
    return torch.zeros(3, size, 1, 584, dtype=torch.uint8)


def inputs_of(contract):
    if contract == "topk":
        return {
            "scores": torch.zeros(4, 1024),
            "lengths": ints(4),
            "out": ints(4, 512),
            "workspace": torch.zeros(16, dtype=torch.uint8),
            "k": 512,
            "max_seq_len": 700,
        }
    if contract == "router":
        return {
            "logits": torch.zeros(4, 256),
            "bias": torch.zeros(256),
            "token_ids": ints(4),
            "hash_table": ints(9, 6),
            "top_k": 6,
            "scale": 1.5,
        }
    return {
        "q": torch.zeros(4, 64, 512, dtype=torch.bfloat16),
        "out": torch.zeros(4, 64, 512, dtype=torch.bfloat16),
        "kv": torch.zeros(9, 512, dtype=torch.bfloat16),
        "paged_kv": pages(64),
        "extra_paged_kv": pages(2),
        "indices": ints(4, 128),
        "extra_indices": ints(4, 512),
        "lengths": ints(4),
        "extra_lengths": ints(4),
        "sink": torch.zeros(64),
        "scale": 0.5,
    }


def register(library_name, operator, inputs):
    """Returns the list to which each call's arguments are added."""
    namespace, _, name = operator.partition("::")
    (file,) = folder_of("vllm").glob(f"{library_name}.*so")
    (schema,) = set(re.findall(rb"\0(%s\(Tensor[ -~]*)" % name.encode(), file.read_bytes()))
    torch.library.define(operator, schema.decode().removeprefix(name))
    parsed = getattr(getattr(torch.ops, namespace), name).default._schema
    known, calls = dict(inputs), []

    def described(value):
        if not isinstance(value, torch.Tensor):
            return value
        tensors = ((n, t) for n, t in known.items() if isinstance(t, torch.Tensor))
        shared = (n for n, tensor in tensors if tensor.data_ptr() == value.data_ptr())
        return f"{next(shared, 'other')}{list(value.shape)}"

    def note(*values):
        names = (argument.name for argument in parsed.arguments)
        calls.append(dict(zip(names, map(described, values), strict=False)))
        results = [ints(1) for _ in parsed.returns]
        known.update((f"result{n}", result) for n, result in enumerate(results))
        return tuple(results) or None

    torch.library.impl(operator, "cpu", note)
    sys.modules[f"vllm.{library_name}"] = types.ModuleType(library_name)
    return calls


def main(name, library_name, operator):
    (target,) = (t for t in loading.discover("pytest_dsv4.adapters.vllm") if t.name == name)
    inputs, code = inputs_of(target.contract), loading.code_of(target)
    calls = register(library_name, operator, inputs)
    torch.ops.deep_select.get_alignment_requirement = lambda: (1024, 32)
    call = code() if inspect.isclass(code) else code
    call(**{name: inputs.get(name) for name in inspect.signature(call).parameters})
    return calls


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
