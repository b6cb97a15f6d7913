"""What vLLM's GPU targets pass to their operators, bound to each release's own schemas."""

import pytest

pytestmark = pytest.mark.release

NEWEST = ["vllm-0.35.0", "vllm-0.36.0"]
RELEASES = ["vllm-0.27.1", *NEWEST]


def calls(engine, target, library, operator):
    return engine.script("vllm_calls.py", f"vllm/{target}", library, operator)


def has(call, **expected):
    return {name: call[name] for name in expected} == expected


@pytest.mark.parametrize("name", NEWEST)
def test_deep_select_gets_each_rows_end_and_fills_with_minus_one(release, name):
    (call,) = calls(release(name), "deep-select", "_deepselect_C", "deep_select::topk")
    assert has(call, input="scores[4, 1024]", topk=512, begin=None, end="lengths[4]")
    assert has(call, output_index="out[4, 512]", idx_oob_fill_value=-1, abort_when_nan_found=False)


@pytest.mark.parametrize("name", RELEASES)
def test_flashmla_decodes_both_caches_on_an_earlier_layers_schedule(release, name):
    operator = "_flashmla_C::sparse_decode_fwd"
    planning, judged = calls(release(name), "flashmla-decode", "_flashmla_C", operator)
    assert has(planning, tile_scheduler_metadata=None, out_="other[4, 1, 64, 512]")
    assert has(judged, tile_scheduler_metadata="result2[1]", num_splits="result3[1]")
    assert has(judged, q="q[4, 1, 64, 512]", out_="out[4, 1, 64, 512]", attn_sink="sink[64]")
    for call in (planning, judged):
        assert has(call, indices="indices[4, 1, 128]", extra_indices="extra_indices[4, 1, 512]")
        assert has(call, kv="paged_kv[3, 64, 1, 584]", extra_kv="extra_paged_kv[3, 2, 1, 584]")
        assert has(call, topk_length="lengths[4]", extra_topk_length="extra_lengths[4]")


@pytest.mark.parametrize("name", RELEASES)
def test_a_layer_that_routes_by_hash_has_no_bias(release, name):
    operator = "_moe_C::topk_softplus_sqrt"
    (call,) = calls(release(name), "router-cuda", "_moe_C_stable_libtorch", operator)
    assert has(call, bias=None, input_ids="token_ids[4]", tid2eid="hash_table[9, 6]")
