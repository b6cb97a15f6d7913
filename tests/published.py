"""transformers' DeepSeek-V4, tiny and with random weights: a reading that is not ours.

`run(name)` feeds it one request in float64, and returns what every module took and gave:

    for step in run("rolled-back"):
        call = step.call("layers.1.attn_hc")
        (streams,), (post, comb, collapsed) = call.args, call.result

Tensors keep their batch dimension of 1. `model().get_submodule(name)` has a module's weights.
Tests that use this module are marked `published`. It imports transformers at first use.
"""

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

# The widths that the contracts fix are the real ones. Everything else is small.
CONFIG = {
    "head_dim": 512,
    "partial_rotary_factor": 64 / 512,
    "index_head_dim": 128,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "sliding_window": 128,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 3,
    "layer_types": [
        "sliding_attention",
        "compressed_sparse_attention",  # ratio 4, with the indexer
        "heavily_compressed_attention",  # ratio 128
    ],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "vocab_size": 97,
    "hidden_size": 64,
    "q_lora_rank": 32,
    "num_attention_heads": 4,
    "o_groups": 2,
    "o_lora_rank": 16,
    "index_n_heads": 8,
    "index_topk": 16,
    "n_routed_experts": 16,
    "moe_intermediate_size": 8,
}

# Each step is (tokens fed, how many of the last of them are then rejected). Every history
# accepts the same 270 tokens: two windows, and two entries at ratio 128.
TOKENS = 270
HISTORIES = {
    "whole": ((270, 0),),
    "chunked": ((3, 0), (123, 0), (1, 0), (1, 0), (1, 0), (141, 0)),
    # Rejected drafts complete entries of both ratios, at 128 and at 256.
    "rolled-back": ((125, 0), (6, 4), (2, 1), (125, 0), (6, 5), (6, 0), (10, 0)),
}

# Recorded as "MODULE:FUNCTION", where MODULE is the innermost module that calls the function.
FUNCTIONS = (
    "apply_rotary_pos_emb",
    "compress_kv",
    "eager_attention_forward",
    "select_topk_indices",
)


@dataclass(frozen=True)
class Call:
    args: tuple
    kwargs: dict
    result: object


@dataclass(frozen=True)
class Step:
    """One forward pass."""

    positions: torch.Tensor  # of the tokens fed, [tokens]
    accepted: int  # the first so many of them are kept, and the rest rolled back
    calls: dict[str, list[Call]]  # by name, in the order made; "" is the whole model

    def call(self, name):
        (only,) = self.calls[name]
        return only


class Float64(TorchFunctionMode):
    """Widens each request for float32, which the model makes whatever its own type is."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        if function is torch.Tensor.float:
            function = torch.Tensor.double
        keywords = {name: widened(value) for name, value in (kwargs or {}).items()}
        return function(*map(widened, args), **keywords)


def source():
    """The module that defines the model."""
    from transformers.models.deepseek_v4 import modeling_deepseek_v4

    return modeling_deepseek_v4


@functools.cache
def model():
    """Every weight is random, and exact in bfloat16, so that any input type can hold it."""
    config = source().DeepseekV4Config(
        **CONFIG, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        built = source().DeepseekV4Model(config).double().eval().requires_grad_(False)
        for name, weight in built.state_dict().items():
            weight.copy_(_random(name, weight))
    return built


def _random(name, like):
    # The model's own initial values are mostly 0 and 1, which would hide a misplaced weight.
    if name.endswith("tid2eid"):
        return torch.rand(len(like), CONFIG["n_routed_experts"]).argsort()[:, : like.shape[1]]
    values = torch.randn(like.shape)
    if name.endswith(("norm.weight", "scale")):
        values = 1 + values / 4
    elif like.ndim > 1 and not name.endswith(("position_bias", "embed_tokens.weight")):
        values = values / like.shape[-1] ** 0.5
    return values.bfloat16()


@functools.cache
def run(history):
    """The steps of one of `HISTORIES`. They are shared among tests: change no tensor in place."""
    from transformers import DynamicCache

    vocabulary = CONFIG["vocab_size"]
    text = torch.randint(vocabulary, (TOKENS,), generator=torch.Generator().manual_seed(0))
    cache = DynamicCache(config=model().config)
    cache.activate_past_recording()
    steps, start = [], 0
    for fed, rejected in HISTORIES[history]:
        accepted = fed - rejected
        ids = text[start : start + fed].clone()
        ids[accepted:] = (ids[accepted:] + 1) % vocabulary
        with _recording() as calls, Float64():
            model()(input_ids=ids[None], cache=cache, use_cache=True)
            cache.crop(-rejected)
        steps.append(Step(torch.arange(start, start + fed), accepted, dict(calls)))
        start += accepted
    return tuple(steps)


@contextlib.contextmanager
def _recording():
    calls, running = defaultdict(list), []

    def recorded(function, module=None):
        def wrapper(*args, **kwargs):
            name = f"{running[-1]}:{function.__name__}" if module is None else module
            running.append(running[-1] if module is None else module)
            taken = _copied(args), _copied(kwargs)
            result = function(*args, **kwargs)
            running.pop()
            calls[name].append(Call(*taken, _copied(result)))
            return result

        return wrapper

    with contextlib.ExitStack() as patches:
        for name, module in model().named_modules():
            wrapper = recorded(module.forward, name)
            patches.enter_context(mock.patch.object(module, "forward", wrapper))
        for name in FUNCTIONS:
            wrapper = recorded(getattr(source(), name))
            patches.enter_context(mock.patch.object(source(), name, wrapper))
        yield calls


def _copied(value):
    """The cache overwrites its entries in later steps."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value
