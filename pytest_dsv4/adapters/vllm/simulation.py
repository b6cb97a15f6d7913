"""What vLLM's builders need in place of a model, and of the GPU that picks their path."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from pytest_dsv4.core.errors import AdapterError


class _Unsimulated(AdapterError, AttributeError):
    """An `AttributeError` too, so that vLLM's own `getattr` defaults still apply."""


class StandIn(SimpleNamespace):
    """Asked for more than it has, it blames the adapter, not the code that asked."""

    def __getattr__(self, name: str) -> Any:
        raise _Unsimulated(f"this vLLM reads {name!r}, which the adapter does not provide")


def config(
    next_n: int, max_requests: int, max_tokens: int, max_len: int, adaptive: bool
) -> StandIn:
    drafts = next_n - 1
    speculative = StandIn(
        num_speculative_tokens=drafts,
        enable_adaptive_verification=adaptive,
        parallel_drafting=False,
        max_num_new_slots_for_drafting=0,
    )
    model = StandIn(
        index_topk=512,
        index_n_heads=32,
        index_head_dim=128,
        candidate_topk_blocks=2048,
        candidate_block_size=8,
    )
    return StandIn(
        num_speculative_tokens=drafts,
        speculative_config=speculative if drafts else None,
        scheduler_config=StandIn(max_num_seqs=max_requests, max_num_batched_tokens=max_tokens),
        model_config=StandIn(
            max_model_len=max_len,
            hf_config=model,
            hf_text_config=model,
            architectures=["DeepseekV4ForCausalLM"],
        ),
        parallel_config=StandIn(
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
            cp_kv_cache_interleave_size=1,
            tensor_parallel_size=1,
            use_ubatching=False,
        ),
        attention_config=StandIn(
            use_fp4_indexer_cache=False,
            resolve_indexer_kv_dtype=lambda default: default,
            sparse_mla_prefill_workspace_factor=5,
        ),
        compilation_config=StandIn(static_forward_context={}, cudagraph_mode=None),
        kernel_config=StandIn(enable_jit_warmup=False, sparse_indexer_topk_backend="auto"),
    )


@contextlib.contextmanager
def as_architecture(sm: int, *classes: type) -> Iterator[None]:
    """Make the modules of these classes, and of their bases, see a CUDA GPU with DeepGEMM."""
    platform = StandIn(
        is_cuda=lambda: True,
        is_cuda_alike=lambda: True,
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_device_capability_family=lambda family: family // 10 == sm // 10,
        has_device_capability=lambda least: sm >= least,
        get_device_capability=lambda: StandIn(major=sm // 10, minor=sm % 10),
    )
    workspaces = StandIn(get_persistent_resource=lambda key, allocate: allocate())
    replacements = {
        "current_platform": platform,
        "has_deep_gemm": lambda: True,
        "has_deep_gemm_sparse_mqa": lambda: True,
        "has_deep_select": lambda: True,
        "check_deep_select_layout": lambda *args: None,
        "current_workspace_manager": lambda: workspaces,
        "num_compute_units": lambda *args: 132,
        "get_num_sms": lambda: 132,
        "get_paged_mqa_logits_metadata": _no_schedule,
    }
    names = {base.__module__ for cls in classes for base in cls.__mro__}
    with contextlib.ExitStack() as patches:
        for module in filter(None, map(sys.modules.get, (*names, "vllm.utils.deep_gemm"))):
            for name in replacements.keys() & vars(module).keys():
                patches.enter_context(mock.patch.object(module, name, replacements[name]))
        try:
            yield
        except RuntimeError as problem:
            if traceback.extract_tb(problem.__traceback__)[-1].filename.endswith("/deep_gemm.py"):
                raise AdapterError(f"the adapter does not simulate this call: {problem}") from None
            raise


def _no_schedule(lengths: torch.Tensor, block_size: int, units: int, **_: object) -> torch.Tensor:
    return torch.zeros(units + 1, 2, dtype=torch.int32, device=lengths.device)
