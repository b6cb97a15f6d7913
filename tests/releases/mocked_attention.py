"""The attention targets for SM100 and SM120, on a CPU. Only what is compiled is replaced.

SGLang's torch fallback, which the suite checks as a target of its own, stands in for each kernel.
"""

import dataclasses
import inspect
from types import SimpleNamespace

import torch
from flashinfer.mla import _core
from flashinfer.mla._sparse_mla_sm120 import _api, _execution, _prepared
from sglang.kernels.ops.attention.dsv4 import decode_attention_sm100_gluon
from sglang.kernels.ops.attention.flash_mla_sm120 import _sm120_sparse_decode_fwd

from pytest_dsv4.adapters.flashinfer.attention import sm120_decode
from pytest_dsv4.adapters.sglang.sm120_attention import FlashInfer
from pytest_dsv4.adapters.sglang.swapab_attention import SwapAB
from pytest_dsv4.core.declaring import attach, declared


def attend(q, cache, indices, lengths, sink, scale, extra, extra_indices, extra_lengths):
    """The output, and the log of each softmax's sum."""

    def rows(listed):
        return None if listed is None else listed.reshape(len(q), 1, -1)

    first = (q.reshape(len(q), 1, -1, 512), cache, rows(indices), lengths, sink, 512, scale)
    out, lse = _sm120_sparse_decode_fwd(*first, extra, rows(extra_indices), extra_lengths)
    return out[:, 0], lse[:, :, 0]


def replace_runner(name):
    """Each call must bind to the signature of the function that would plan and launch it."""
    signature = inspect.signature(getattr(_prepared, name))

    def run(*arguments, **keywords):
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = bound.arguments
        assert given["q"].is_contiguous()
        assert given["output"].is_contiguous()
        names = "q cache indices lengths sink scale extra extra_indices extra_lengths"
        given["output"].copy_(attend(*map(given.get, names.split()))[0])

    setattr(_prepared, name, run)


class SplitKernel:
    """Puts all of a token's keys in its first split. SGLang's own kernel joins the splits."""

    signature = inspect.signature(decode_attention_sm100_gluon.partial_gluon.fn)

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, num_warps, **keywords):
        given = SimpleNamespace(**self.signature.bind(*arguments, **keywords).arguments)
        extra = (given.E, given.EI, given.EL) if given.NE else (None,) * 3
        out, lse = attend(given.Q, given.K, given.IDX, given.L, None, given.SCALE, *extra)
        given.PART.zero_()[:, 0] = out
        given.MAX.zero_()[:, 0] = lse
        given.SUM.zero_()[:, 0] = lse > -torch.inf


class Module:
    """FlashInfer's compiled module, which also answers questions about the cache's format."""

    def resolve_format(self, width, scale_format):
        assert (width, scale_format) == (512, "auto")
        return 1

    def format_info(self, model):
        return {"query_dim": 512, "value_dim": 512, "bytes_per_token": 584}

    def __getattr__(self, name):
        return None


replace_runner("functional_run")
replace_runner("caller_run")
_core.get_compute_capability = lambda device: (12, 0)
_core.is_sm12x_supported = lambda device: True
_api._get_sparse_mla_sm120_decode_module = Module
_execution.query = lambda name, *arguments, **_: getattr(Module(), name)(*arguments)
decode_attention_sm100_gluon.partial_gluon = SplitKernel()

for code in (sm120_decode, FlashInfer, SwapAB):
    own = declared(code)
    keywords = dataclasses.replace(own.keywords, devices=("cpu",), unavailable=None)
    attach(code, dataclasses.replace(own, keywords=keywords))
