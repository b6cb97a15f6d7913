"""Manifold-constrained hyper-connections: a token's four residual streams, around each sublayer.

The pre step projects the streams onto three mixes, and collapses them to the sublayer's input. The
post step mixes the sublayer's output back in. A target does the parts whose inputs it names.
"""

import math

from pytest_dsv4.contracts.kernel import Form, Kernel, Reads, Returns
from pytest_dsv4.contracts.mhc.cases import MhcCase
from pytest_dsv4.contracts.mhc.limits import MhcKeywords, refusal, shapes_of


def _input(axes: str, dtype: str, part: str, constant: bool = False) -> Reads:
    return Reads(axes, dtype, math.nan, when=lambda case: part in case.given, constant=constant)


def _result(name: str, axes: str, dtype: str) -> dict[str, Returns]:
    form = Form(lambda _: (dtype,), alignment=16)  # the next kernel loads 16 bytes at a time
    return {name: Returns(axes, "floats", form=form, when=lambda case: name in case.parts.results)}


KERNEL = Kernel(
    "mhc",
    MhcCase,
    {
        "streams": _input("tokens 4 hidden", "bfloat16", "streams"),
        "embedding": _input("tokens hidden", "bfloat16", "embedding"),
        "x": _input("tokens hidden", "bfloat16", "x"),
        "post": _input("tokens 4", "float32", "x"),
        "comb": _input("tokens 4 4", "float32", "x"),
        "pre_mix": _input("tokens 4", "float32", "pre_mix"),
        "fn": _input("24 width", "float32", "fn", constant=True),
        "scale": _input("3", "float32", "fn", constant=True),
        "base": _input("24", "float32", "fn", constant=True),
        "norm_weight": _input("hidden", "bfloat16", "norm_weight", constant=True),
    },
    refusal,
    returns={
        **_result("new_streams", "tokens 4 hidden", "bfloat16"),
        **_result("layer_input", "tokens hidden", "bfloat16"),
        **_result("next_post", "tokens 4", "float32"),
        **_result("next_comb", "tokens 4 4", "float32"),
        **_result("next_pre", "tokens 4", "float32"),
    },
    fixed={"norm_eps": lambda case: case.norm_eps},
    features=("embedding", "x", "fn", "pre_mix", "norm_weight"),
    keywords=MhcKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {"hidden": (case.hidden,)},
    rows="tokens",
    row_inputs=("streams", "embedding", "x", "post", "comb", "pre_mix"),
)
CONTRACT = KERNEL.contract()
