"""Each oracle accepts what transformers' DeepSeek-V4 computes, and no longer does if misread.

A check hands one step of the model to an oracle, as if a target had computed it. Its keywords are
our reading of the model. The compressor and mHC have files of their own.
"""

import published
import pytest
import torch

from pytest_dsv4 import Violation, testing
from pytest_dsv4.contracts import norm_rope, quantising, records
from pytest_dsv4.contracts.attention.oracle import Attended
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.intervals import Interval
from pytest_dsv4.contracts.kernel import find_kernel
from pytest_dsv4.contracts.metadata.cases import Batch
from pytest_dsv4.contracts.metadata.oracle import Produced
from pytest_dsv4.contracts.metadata.tokens import tokens_of
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.contracts.pools import Pool
from pytest_dsv4.contracts.router.cases import RouterCase, Row, Step
from pytest_dsv4.contracts.slots.cases import Request, SlotsCase
from pytest_dsv4.contracts.store.cases import StoreCase
from pytest_dsv4.core.targets import Target

pytestmark = pytest.mark.published

RATIOS = {1: 4, 2: 128}  # by layer. Layer 0 has only its window, and routes by hash
INDEXER = "layers.1.self_attn.compressor.indexer"


def judged(contract, case, inputs, outputs):
    kernel = find_kernel(contract)
    target = Target("the model", contract, frozenset(), frozenset(), kernel.keywords(), "")
    return kernel.part("oracle").judge(Call(case, 0, target, inputs, outputs, ""))


def module(name):
    return published.model().get_submodule(name)


def length_after(step):
    return int(step.positions[-1]) + 1


def as_it_is(tensor):
    return tensor


def assert_equal_in_float64(ours, theirs):
    """Tighter than an oracle's bound, which leaves room for a kernel's roundings."""
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-11)


def router(step, layer, logits=as_it_is, bias=as_it_is, tokens=as_it_is, scale=1.5, shared=1):
    name = f"layers.{layer}.mlp"
    gate, (given, weights, ids) = module(f"{name}.gate"), step.call(f"{name}.gate").result
    (rows, experts), table = given.shape, getattr(gate, "tid2eid", ())
    case = RouterCase(
        rows, experts, 6, (Step((Row(),)),), scale, vocabulary=len(table), shared_experts=1
    )
    inputs = {
        "logits": logits(given),
        "bias": bias(getattr(gate, "e_score_correction_bias", torch.ones(experts))),
        "token_ids": tokens(step.call("").kwargs["input_ids"][0]),
        "hash_table": table,
    }
    # The model has no column for its shared expert, so the weight is read from the layer's output.
    rest = step.call(name).result[0] - step.call(f"{name}.experts").result
    own = shared * step.call(f"{name}.shared_experts").result[0]
    weight = (rest * own).sum(1, keepdim=True) / own.square().sum(1, keepdim=True)
    ids = torch.nn.functional.pad(ids, (0, 1), value=experts)
    outputs = {"weights": torch.cat((weights, weight), 1), "ids": ids}
    judged("router", case, inputs, outputs).expect_right()


def attended(step, layer):
    """The call, and which of the window's keys and of the compressed entries each token sees."""
    call = step.call(f"layers.{layer}.self_attn:eager_attention_forward")
    seen, entries = call.args[4][0, 0] == 0, 0
    if layer in RATIOS:
        entries = step.call(f"layers.{layer}.self_attn.compressor").result[1].shape[-1]
    return call, *seen.tensor_split([seen.shape[1] - entries], 1)


def attention(step, layer, scale=512**-0.5, sink=as_it_is, entries=True):
    call, in_window, compressed = attended(step, layer)
    layer, q, kv, _, _ = call.args
    named, out = torch.cat((in_window, compressed & entries), 1), call.result[0][0]
    result = Attended(q[0].transpose(0, 1), kv[0, 0], named, scale, sink(layer.sinks), out)
    result.expect_right()
    assert_equal_in_float64(result.exact[1], out)


def contexts(step, ratio, shift=0):
    """What the metadata oracle has each of the step's tokens see."""
    count = len(step.positions)
    return testing.context_lengths([length_after(step) + shift], [count], count, ratio)


def metadata(step, ratio, shift=0):
    if ratio == 1:
        seen = step.call("layers.0").kwargs["position_ids"][0] + 1
    elif ratio == 4:
        seen = step.call(f"{INDEXER}:select_topk_indices").args[0][0].isfinite().sum(1)
    else:
        seen = attended(step, 2)[2].sum(1)
    batch = Batch((length_after(step) + shift,), (len(seen),), len(seen), len(seen))
    tokens = tokens_of(batch, ratio)
    Produced(batch, tokens, 0, seen.tolist(), None, None, False, "", 256).expect_right()


def picks(step):
    """The model leaves out the columns that no token can fill."""
    taken = step.call(INDEXER).result[0]
    return torch.nn.functional.pad(
        taken, (0, module(INDEXER).index_topk - taken.shape[1]), value=-1
    )


def topk(step, scores=as_it_is, shift=0):
    given = scores(step.call(f"{INDEXER}.scorer").result[0])
    testing.check_topk(given, torch.tensor(contexts(step, 4, shift)), picks(step))


def indexer(step, queries=as_it_is, weights=as_it_is, shift=0):
    """The contract's inputs are FP8, so the scorer runs again on its own inputs, rounded."""
    scorer, format = module(f"{INDEXER}.scorer"), FORMATS["indexer-fp8"]
    q, keys, hidden = step.call(f"{INDEXER}.scorer").args
    q, held = q.to(torch.float8_e4m3fn), quantising.canonical(keys[0], format)
    rounded = records.decode(held, format)
    with published.Float64():
        scores = scorer(q.double(), rounded[None], hidden)[0]
    (tokens, count), heads = scores.shape, q.shape[2]
    case = IndexerCase(
        1, heads, count, ((length_after(step),),), flat_keys=count, per_request=tokens, ratio=4
    )
    # Engines fold both of the scorer's factors into the weights.
    folded = step.call(f"{INDEXER}.scorer.weights_proj").result[0] / (128 * heads) ** 0.5
    inputs = {
        "q": queries(q[0].double()).to(q.dtype),
        "weights": weights(folded),
        "lengths": torch.tensor(case.lengths(0)),
        "keys": held[:, :128].roll(shift, 0).contiguous(),
        "key_scales": held[:, 128:].roll(shift, 0).contiguous(),
        "row_starts": torch.zeros(tokens, dtype=torch.int32),
    }
    result = judged("indexer", case, inputs, {"scores": scores})
    result.expect_right()
    assert_equal_in_float64(result.due, scores.where(result.live, 0)[:, : result.due.shape[1]])


def rope_table(kind):
    positions = torch.arange(published.TOKENS + 128)[None]
    with published.Float64():
        cos, sin = module("rotary_emb")(torch.zeros(1).double(), positions, layer_type=kind)
    return torch.cat((cos[0, :, ::2], sin[0, :, ::2]), 1)


def in_halves(values):
    """So that what is taken for interleaved pairs are channels 32 apart, as in other models."""
    order = torch.arange(64).view(2, 32).T.flatten()
    return torch.cat((values[..., :-64], values[..., -64:][..., order]), -1)


def store(step, name, ratio=1, channels=as_it_is, weight=as_it_is, table=as_it_is, grouped=True):
    """From the input of a module's `kv_norm` to its keys: a window's, or compressed entries."""
    norm, turns = step.call(f"{name}.kv_norm"), step.calls[f"{name}:apply_rotary_pos_emb"]
    (keys,) = (turn.result[0, 0] for turn in turns if turn.args[0][0].equal(norm.result))
    (tokens, width), values, keys = keys.shape, channels(norm.args[0][0]), channels(keys)
    format = "v4" if width == 512 else "indexer-fp8"
    layout = FORMATS[format]
    pool = Pool(format, 1, tokens + 1, layout.record_bytes)
    case = StoreCase(tokens, pool, norm="ordinary", rope="angles", ratio=ratio if grouped else 1)
    groups = int(step.positions[0]) // ratio + torch.arange(tokens)
    inputs = {
        "values": values,
        "norm_weight": weight(channels(module(f"{name}.kv_norm").weight)),
        "cos_sin": table(rope_table("main" if name == "layers.0.self_attn" else "compress")),
        "positions": (groups + 1) * ratio - 1,  # of the token that completes the group
        "slots": torch.arange(tokens),
        "cache": torch.zeros(pool.pages, 1, layout.record_bytes, dtype=torch.uint8),
    }
    cache = inputs["cache"].clone()
    cache[:tokens, 0] = quantising.canonical(keys, layout)
    judged("store", case, inputs, {"cache": cache}).expect_right()
    normed = norm_rope.normed(Interval.around(values), inputs["norm_weight"], case.epsilon)
    assert norm_rope.turned(normed, inputs["cos_sin"][groups * ratio]).holds(keys).all()


def slots(step, layer, window=128, shift=0):
    """With a page for each slot, entry j lies in slot j, and position p in slot 1000 + p."""
    _, in_window, compressed = attended(step, layer)
    tokens, length, ratio = len(step.positions), length_after(step), RATIOS.get(layer, 1)
    positions = torch.arange(length - in_window.shape[1], length)
    named = torch.cat((1000 + positions, torch.arange(compressed.shape[1])))
    seen = named.where(torch.cat((in_window, compressed), 1), -1)
    inputs = {
        "requests": torch.zeros(tokens, dtype=torch.int32),
        "live": torch.ones(tokens, dtype=torch.bool),
        "positions": step.positions + shift,
        "block_table": 1000 + torch.arange(1000)[None],
    }
    k = 0
    if layer in RATIOS:
        entry, count = torch.arange(3), torch.tensor(contexts(step, ratio))[:, None]
        inputs["indices"] = picks(step) if ratio == 4 else entry.where(entry < count, -1)
        inputs.update(window_table=inputs["block_table"], block_table=torch.arange(1000)[None])
        k = inputs["indices"].shape[1]
    case = SlotsCase(tokens, ((Request(length, tokens),),), 1, 1000, k, window, ratio)
    outputs = {"slots": seen, "counts": torch.full((tokens,), seen.shape[1])}
    judged("slots", case, inputs, outputs).expect_right()


WINDOW, ENTRIES = "layers.0.self_attn", "layers.1.self_attn.compressor"
CHECKS = {
    "router by hash": (router, 0),
    "router by score": (router, 1),
    "attention to the window": (attention, 0),
    "attention at ratio 4": (attention, 1),
    "attention at ratio 128": (attention, 2),
    "metadata at ratio 1": (metadata, 1),
    "metadata at ratio 4": (metadata, 4),
    "metadata at ratio 128": (metadata, 128),
    "topk": (topk,),
    "indexer": (indexer,),
    "store of the window": (store, WINDOW),
    "store at ratio 4": (store, ENTRIES, 4),
    "store at ratio 128": (store, "layers.2.self_attn.compressor", 128),
    "store of the indexer's keys": (store, INDEXER, 4),
    "slots of the window": (slots, 0),
    "slots at ratio 4": (slots, 1),
    "slots at ratio 128": (slots, 2),
}


def sigmoid_scores(logits):
    """The logits whose `sqrt(softplus)` is the sigmoid of these."""
    return logits.sigmoid().square().expm1().log()


MISREADINGS = [
    ("router by score", "sigmoid scores", {"logits": sigmoid_scores}),
    ("router by score", "no bias", {"bias": torch.zeros_like}),
    ("router by score", "no scale", {"scale": 1.0}),
    ("router by score", "a scaled shared expert", {"shared": 1.5}),
    ("router by hash", "sigmoid scores", {"logits": sigmoid_scores}),
    ("router by hash", "the token before", {"tokens": lambda ids: ids.roll(1)}),
    ("attention to the window", "no sink", {"sink": lambda sinks: None}),
    ("attention to the window", "a scaled sink", {"sink": lambda sinks: sinks / 512**0.5}),
    ("attention to the window", "the scale of 448 channels", {"scale": 448**-0.5}),
    ("attention at ratio 4", "no entries", {"entries": False}),
    ("attention at ratio 128", "no entries", {"entries": False}),
    ("metadata at ratio 1", "a token does not see itself", {"shift": -1}),
    ("metadata at ratio 4", "an entry is seen a token late", {"shift": -1}),
    ("metadata at ratio 128", "an entry is seen a token early", {"shift": 1}),
    ("topk", "by magnitude", {"scores": torch.abs}),
    ("topk", "an entry is seen a token late", {"shift": -1}),
    ("indexer", "ReLU keeps the other side", {"queries": torch.neg, "weights": torch.neg}),
    ("indexer", "weights have no sign", {"weights": torch.abs}),
    ("indexer", "the key before", {"shift": 1}),
    ("store of the window", "RoPE pairs the halves", {"channels": in_halves}),
    ("store of the window", "RoPE on the first channels", {"channels": lambda x: x.roll(-64, -1)}),
    ("store of the window", "sines first", {"table": lambda table: table.roll(32, 1)}),
    ("store of the window", "one plus the weight", {"weight": lambda weight: 1 + weight}),
    ("store at ratio 4", "RoPE at the group's last token", {"grouped": False}),
    ("store of the indexer's keys", "RoPE pairs the halves", {"channels": in_halves}),
    ("slots of the window", "127 keys", {"window": 127}),
    ("slots of the window", "129 keys", {"window": 129}),
    ("slots at ratio 4", "a token does not see itself", {"shift": -1}),
]


def check(name, history, **reading):
    function, *arguments = CHECKS[name]
    for step in published.run(history):
        function(step, *arguments, **reading)


def test_every_history_gives_the_same_result():
    whole, *others = (
        torch.cat([step.call("norm").result[0, : step.accepted] for step in published.run(history)])
        for history in published.HISTORIES
    )
    for other in others:
        assert_equal_in_float64(other, whole)


@pytest.mark.parametrize("history", published.HISTORIES)
@pytest.mark.parametrize("name", CHECKS)
def test_the_oracle_accepts_the_model(name, history):
    check(name, history)


@pytest.mark.parametrize(
    ("name", "reading"),
    [pytest.param(name, reading, id=f"{name}: {what}") for name, what, reading in MISREADINGS],
)
def test_a_misreading_is_rejected(name, reading):
    with pytest.raises(Violation):
        check(name, "rolled-back", **reading)
