"""Reads a model's shapes from its `config.json`."""

from __future__ import annotations

import reprlib
from pathlib import Path
from typing import Any

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.core.models import MODELS, Model
from pytest_dsv4.core.validation import require
from pytest_dsv4.report import storage

MAX_CONFIG_BYTES = 2**24
# The largest that the contracts can generate.
MAX_HEADS, WIDTH, MAX_K = 128, 512, 8192
MAX_EXPERTS, MAX_TOP_K = 1024, 32
MAX_NEXT_N, MAX_RATIO = 8, 256

Config = dict[str, Any]


def read_config(path: Path) -> Model:
    """`path` is the file, or the folder that holds it."""
    path = path / "config.json" if path.is_dir() else path
    with storage.naming(f"model config {path}"):
        document = storage.read_json(path, MAX_CONFIG_BYTES)
        if not isinstance(document, dict):
            raise BadInput("it is not a model's config, which has named fields")
        # A model with a vision tower nests these.
        text = document.get("text_config")
        fields = (
            {**document, **{k: v for k, v in text.items() if v is not None}}
            if isinstance(text, dict)
            else document
        )
        return _model(str(path), {name: v for name, v in fields.items() if v is not None})


def _model(name: str, config: Config) -> Model:
    _whole(config, "head_dim", WIDTH, WIDTH, default=WIDTH)
    ratios = _ratios(config)
    usual = MODELS["v4.1" if max(ratios) <= 2 else "flash"]
    if usual.generation == "v4":
        ratios = tuple(ratio for ratio in ratios if ratio > 1)  # 1 is a layer with only a window
    routers = [_router(config, "n_routed_experts", "num_experts_per_tok")]
    if config.get("dspark_n_routed_experts"):
        own_width = "dspark_num_experts_per_tok" in config
        width = "dspark_num_experts_per_tok" if own_width else "num_experts_per_tok"
        routers.append(_router(config, "dspark_n_routed_experts", width))
    drafts = _whole(config, "dspark_block_size", 0, MAX_NEXT_N - 1, default=0)
    scale = _field(config, "routed_scaling_factor")
    fits = type(scale) in (int, float) and 2**-10 <= scale <= 2**10
    require(fits, f"routed_scaling_factor must be 2^-10 to 2^10, got {reprlib.repr(scale)}")
    return Model(
        name,
        usual.generation,
        heads=_whole(config, "num_attention_heads", 1, MAX_HEADS),
        index_topk=_whole(config, "index_topk", 16, MAX_K),
        routers=tuple(routers),
        scale=float(scale),
        ratios=ratios,
        next_n=drafts + 1 if drafts else usual.next_n,
        max_context=min(
            _whole(config, "max_position_embeddings", 1, 2**31, default=2**31), usual.max_context
        ),
        window=_whole(config, "sliding_window", 16, 1024, default=usual.window),
        hidden=_whole(config, "hidden_size", 1, 2**14, default=usual.hidden),
    )


def _router(config: Config, experts: str, top_k: str) -> tuple[int, int]:
    count = _whole(config, experts, 2, MAX_EXPERTS)
    return count, _whole(config, top_k, 1, min(count - 1, MAX_TOP_K))


def _ratios(config: Config) -> tuple[int, ...]:
    """Checkpoints list one for each layer, and transformers saves one for each kind of layer."""
    rates = config.get("compress_rates")
    saved = isinstance(rates, dict) and "compress_ratios" not in config
    listed = list(config["compress_rates"].values()) if saved else _field(config, "compress_ratios")
    fit = isinstance(listed, list) and all(type(n) is int and 0 <= n <= MAX_RATIO for n in listed)
    require(fit and any(listed), f"compress_ratios must list numbers to {MAX_RATIO}, not all 0")
    return tuple(sorted({*listed} - {0}))


def _field(config: Config, name: str) -> Any:
    require(name in config, f"it lacks the field {name!r}")
    return config[name]


def _whole(config: Config, name: str, least: int, most: int, default: int | None = None) -> int:
    value = _field(config, name) if default is None else config.get(name, default)
    due = f"a whole number from {least} to {most}" if least < most else least
    fits = type(value) is int and least <= value <= most
    require(fits, f"{name} must be {due}, got {reprlib.repr(value)}")
    return int(value)
