"""The mHC oracle accepts what transformers' DeepSeek-V4 computes, and no other reading does."""

import copy

import published
import pytest

from pytest_dsv4.contracts.mhc import bounds
from pytest_dsv4.contracts.mhc.oracle import Mixed
from pytest_dsv4.core.errors import Violation

pytestmark = pytest.mark.published

NORMS = {"attn_hc": "input_layernorm", "ffn_hc": "post_attention_layernorm"}


def expect_right(inputs, **results):
    Mixed(inputs, results, "float32", published.model().config.rms_norm_eps).expect_right()


def weights_of(name):
    return dict(published.model().get_submodule(name).named_parameters())


def pre_step(step, name):
    """Its inputs, and its results."""
    call = step.call(name)
    post, comb, layer_input = (each[0] for each in call.result)
    results = {"layer_input": layer_input, "next_post": post, "next_comb": comb}
    return {"streams": call.args[0][0], **weights_of(name)}, results


def post_step(step, layer, name):
    inputs, mixes = pre_step(step, f"{layer}.{name}")
    if name == "attn_hc":
        x, new = step.call(f"{layer}.self_attn").result[0], step.call(f"{layer}.ffn_hc").args[0]
    else:
        x, new = step.call(f"{layer}.mlp").result, step.call(layer).result
    given = {"post": mixes["next_post"], "comb": mixes["next_comb"]}
    return {"streams": inputs["streams"], "x": x[0], **given}, new[0]


@pytest.mark.parametrize("history", published.HISTORIES)
def test_each_step_of_each_layer_alone_and_fused(history):
    for step in published.run(history):
        before = {"embedding": step.call("embed_tokens").result[0]}
        for layer in (f"layers.{number}" for number in range(3)):
            for name, norm in NORMS.items():
                inputs, results = pre_step(step, f"{layer}.{name}")
                expect_right(inputs, **results)

                results["layer_input"] = step.call(f"{layer}.{norm}").result[0]
                inputs["norm_weight"] = weights_of(f"{layer}.{norm}")["weight"]
                streams = inputs.pop("streams")
                expect_right(inputs | before, new_streams=streams, **results)

                before, new = post_step(step, layer, name)
                expect_right(before, new_streams=new)


def test_the_head_is_a_pre_step_with_only_the_first_mix():
    (step,) = published.run("whole")
    call, own = step.call("hc_head"), weights_of("hc_head")
    weights = {"fn": own["hc_fn"].repeat(6, 1), "base": own["hc_base"].repeat(6)}
    weights["scale"] = own["hc_scale"].repeat(3)
    expect_right({"streams": call.args[0][0], **weights}, layer_input=call.result[0])


def far_from_balance():
    """A module in the types that it is served in. Its logits lie far apart, and balance slowly."""
    (step,) = published.run("whole")
    module = copy.deepcopy(published.model().get_submodule("layers.1.ffn_hc")).float()
    module.base.mul_(4)
    streams = step.call("layers.1.ffn_hc").args[0].bfloat16()
    post, comb, layer_input = (each[0] for each in module(streams))
    results = {"layer_input": layer_input, "next_post": post, "next_comb": comb}
    return {"streams": streams[0], **dict(module.named_parameters())}, results


def test_where_every_round_counts():
    inputs, results = far_from_balance()
    expect_right(inputs, **results)


@pytest.mark.parametrize(
    "order",
    [tuple(-3 - axis for axis in bounds.ORDER), (*bounds.ORDER, -1), bounds.ORDER[:-2]],
    ids=["rows for columns", "rows last", "19 rounds"],
)
def test_another_sinkhorn_order_in_the_oracle_is_noticed(monkeypatch, order):
    inputs, results = far_from_balance()
    monkeypatch.setattr(bounds, "ORDER", order)
    with pytest.raises(Violation, match="20 rounds give"):
        expect_right(inputs, **results)


def test_comb_read_the_other_way_is_noticed():
    (step,) = published.run("whole")
    inputs, new = post_step(step, "layers.1", "ffn_hc")
    with pytest.raises(Violation, match="new_streams"):
        expect_right({**inputs, "comb": inputs["comb"].mT}, new_streams=new)
