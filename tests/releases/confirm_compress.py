"""Feeds an engine's compressor a history, and judges its entries, with nothing of the suite.

It calls the kernels eagerly, on a state that is never freed. Request p + 1 stands for place p.
"""

import importlib
import os
import pkgutil
from types import SimpleNamespace

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
SGLANG = "sglang.kernels.ops.attention.dsv4"


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype, device=DEVICE)


def vllm_v4(kernel, case, first):
    ops = "vllm.models.deepseek_v4.common.ops"
    save = pkgutil.resolve_name(f"{ops}.save_partial_states._SAVE_PARTIAL_STATES_KERNEL")
    triton = importlib.import_module(f"{ops}.fused_compress_quant_cache")
    is_mx = case.pool and case.pool["format"] == "indexer-fp8-ue8m0"
    triton.mqa_logits_use_mx_scales, triton._n_cu = lambda: bool(is_mx), lambda: 2
    size, columns = (4, 2 * case.width) if case.ratio == 4 else (8, case.width)
    blocks = torch.arange(case.places * case.length // size, device=DEVICE).view(case.places, -1)
    state = zeros(blocks.numel(), size, 2 * columns)

    def step(t, cache):
        slots = (t.ids * case.length + t.positions).where(t.ids > 0, -1)
        save(
            t.kv, t.gate, first.position_bias, t.positions, state, slots, size, columns, case.ratio
        )
        store, more, rows = triton.compress_norm_rope_store_triton, {}, t.slots
        if kernel == "cutedsl":
            home = "vllm.models.deepseek_v4.nvidia.ops.sparse_attn_compress_cutedsl"
            store = pkgutil.resolve_name(f"{home}._SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL")
            if cache is None:
                cache, more = zeros(len(slots), 1, 512).bfloat16(), {"store_full_kv": True}
                rows = torch.arange(len(slots), device=DEVICE)
        elif case.ratio == 128 and t.phase != "decode":
            store = triton.compress_norm_rope_store_two_stage_triton
            more = {"num_decode_tokens": 0, "compress_scratch": zeros(len(slots), 512)}
        batch = len(slots), t.ids.int(), t.positions, slots, blocks.int(), size, columns
        target = first.cos_sin, cache, SimpleNamespace(slot_mapping=rows), {}
        shape = case.width, 64, case.ratio, case.ratio == 4, False, first.norm_weight, 1e-6
        store(
            state,
            *batch,
            *target,
            *shape,
            *{512: (64, 576, 8), 128: (128, 128, 4)}[case.width],
            **more,
        )
        return None if case.pool else cache[:, 0]

    return step


def vllm_v41(kernel, case, first):
    ops = importlib.import_module("vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache")
    ops._JOIN_ROW_PTRS = kernel == "v41"
    ring = max(8, 1 << case.next_n.bit_length())
    state = zeros(case.places, ring, 1024)

    def step(t, cache):
        slots = (t.ids * ring + t.positions % ring).where(t.ids > 0, -1)
        rows = torch.arange(len(slots), device=DEVICE)
        owner = torch.searchsorted(t.query_start_loc, rows, right=True).int() - 1
        latent, fused = zeros(len(slots), 512).bfloat16(), kernel != "v41"
        batch = t.fused, t.positions, state, slots, t.query_start_loc, owner
        into = (None, None, cache, t.slots, first.cos_sin) if fused else ()
        ops.fused_save_compress_norm(*batch, first.norm_weight, 1e-20, case.ratio, latent, *into)
        if cache is not None and not fused:
            ops.rope_quant_insert(latent, t.positions, first.cos_sin, cache, t.slots, case.ratio)
        return latent

    return step


def sglang_ring(case):
    size_of = "sglang.srt.mem_cache.deepseek_v4_memory_pool.get_compress_state_ring_size"
    return pkgutil.resolve_name(size_of)(max(2, case.ratio), case.next_n * (case.next_n > 1))


def sglang_v4(kernel, case, first):
    ops, ring, ratio = importlib.import_module(f"{SGLANG}.compress"), sglang_ring(case), case.ratio
    slots = torch.arange(case.places * case.length, device=DEVICE)
    tables = slots.view(case.places, -1).int(), slots
    state = zeros(len(slots) // 256 * ring // ratio, ratio, 2 * first.kv.shape[1])
    bias = torch.cat(first.position_bias.split(case.width, 1))
    freqs = torch.complex(*first.cos_sin.chunk(2, 1))

    def step(t, cache):
        starts = t.query_start_loc.long().unique()
        ids, ends, new = t.ids[starts[:-1]], t.positions[starts[1:] - 1] + 1, starts.diff()
        if t.phase == "decode":
            lengths = t.positions * (t.ids > 0) + 1
            plan = ops.CompressorDecodePlan.generate(ratio, t.ids, *tables, lengths, 256, ring)
        else:
            eager = t.phase == "prefill" and int(starts[-1]) == len(t.ids)
            sizes = (ends.cpu(), new.cpu()) if eager else (ends, new)
            generate = ops.CompressorPrefillPlan.generate
            plan = generate(ratio, ids, *sizes, *tables, 256, ring, len(t.ids), not eager)
        shape = {"head_dim": case.width, "compress_ratio": ratio}
        ops.compress_norm_rope_store(
            ops.compress_forward(state, t.fused, bias, plan, **shape),
            plan,
            norm_weight=first.norm_weight,
            norm_eps=1e-6,
            freq_cis=freqs,
            out_loc=t.slots.clamp(min=0),
            kvcache=cache.flatten(1),
            page_size=cache.shape[1],
        )

    return step


def sglang_v41(kernel, case, first):
    ops, ring = importlib.import_module(f"{SGLANG}.low_ratio_compress"), sglang_ring(case)
    state, weight = zeros(case.places * ring, 1024), first.norm_weight
    freqs = torch.stack(first.cos_sin.chunk(2, 1), 2).flatten(1)

    def step(t, cache):
        positions, slots = t.positions * (t.ids > 0), t.slots.clamp(min=0)
        into = 1e-20, freqs, cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))
        page = {"page_size": cache.shape[1]}
        if case.ratio == 1:
            return ops.c1_decode_norm_rope_store(
                t.kv.bfloat16(), weight, positions, slots, *into, **page
            )
        batch = t.fused, state, weight, positions, t.ids, (2 * slots + 1) * (t.ids > 0), *into
        if t.phase in ("decode", "verify"):
            drafts = case.next_n if t.phase == "verify" else 1
            return ops.c2_decode_norm_rope_store(*batch, **page, ring_size=ring, draft_len=drafts)
        chunks = t.query_start_loc[:-1], t.query_start_loc.diff()
        return ops.c2_prefill_norm_rope_store(*batch, *chunks, **page, ring_size=ring)

    return step


def sglang_torch(kernel, case, first):
    layers = "sglang.srt.layers.attention"
    backend = object.__new__(
        pkgutil.resolve_name(f"{layers}.deepseek_v4_backend.DeepseekV4AttnBackend")
    )
    ops, ring = importlib.import_module(f"{layers}.dsv4.dsv41_sparse"), sglang_ring(case)
    pool = pkgutil.resolve_name("sglang.srt.mem_cache.deepseek_v4_compress_state.CompressStatePool")
    state = pool(case.places * ring, ring, False, 512, torch.float32, DEVICE, False, 2)
    backend.token_to_kv_pool = SimpleNamespace(get_attention_compress_states=lambda layer: state)
    compressor = ops.DeepseekV41Compressor(1, 512, case.ratio, 1e-20, fused_compress=False)
    compressor.norm.weight = torch.nn.Parameter(first.norm_weight, requires_grad=False)
    freqs, ops._fused_dsv41_kernels = torch.complex(*first.cos_sin.chunk(2, 1)), lambda x: False

    def step(t, cache):
        pooled = t.kv
        if case.ratio == 2:
            batch = {"kv": t.kv, "score": t.gate, "req": t.ids, "pos": t.positions}
            kv, gate = backend._low_ratio_pair_partners(layer_id=0, pad=t.ids == 0, **batch)
            pooled = compressor.pool_pairs(
                torch.stack((kv, t.kv), 1), torch.stack((gate, t.gate), 1)
            )
        at = t.positions // case.ratio * case.ratio
        return ops._rope_fq4(compressor.finish(pooled), freqs[at], 64, compressed_kv=True)

    return step


def entry_of(tokens, case, first):
    """Before RoPE and after it, from one request's (kv, gate) so far."""
    ratio, width, bias = case.ratio, case.width, first.position_bias.cpu()
    group = [(tokens[-ratio:], slice(-width, None))]
    group += [(tokens[-8:-4], slice(width))] if ratio == 4 and len(tokens) > 4 else []
    kv = torch.cat([torch.stack(part)[:, 0, half] for part, half in group]).double()
    gate = torch.cat([(torch.stack(part)[:, 1] + bias)[:, half] for part, half in group]).double()
    weight, epsilon = first.norm_weight.cpu().double(), 1e-6 if ratio > 2 else 1e-20
    latent = torch.rms_norm((kv * gate.softmax(0)).sum(0), (width,), weight, epsilon)
    turn = torch.complex(*first.cos_sin[len(tokens) - ratio].cpu().chunk(2))
    pairs = torch.view_as_real(torch.view_as_complex(latent[-64:].view(32, 2)) * turn)
    return latent, torch.cat((latent[:-64], pairs.flatten()))


def hadamard(entry):
    for span in (1, 2, 4, 8, 16, 32, 64):
        a, b = entry.view(-1, 2, span).unbind(1)
        entry = torch.stack((a + b, a - b), 1).flatten() / 2**0.5
    return entry


def record_at(cache, format, slot):
    """Its bytes, as views: its values, and its scales."""
    page, place = divmod(slot, cache.shape[1])
    size = {"v4": 576, "v4.1-whole": 512, "indexer-fp8": 128, "indexer-fp8-ue8m0": 128}[format]
    if format.endswith("whole"):
        return cache[page, place].tensor_split([size])
    parts = cache[page].flatten().tensor_split([cache.shape[1] * size])
    return [part.view(cache.shape[1], -1)[place] for part in parts]


def decoded(format, values, scales):
    values, scales = values.cpu().clone(), scales.cpu().clone()
    factors = scales.view(torch.float32) if format == "indexer-fp8" else 2.0 ** (scales - 127.0)
    scaled = values[:512].view(torch.float8_e4m3fn).float()
    scaled = scaled * factors.repeat_interleave(len(scaled) // len(factors))
    return (
        torch.cat((scaled[:448], values[448:].view(torch.bfloat16))) if format == "v4" else scaled
    )


def is_off(got, due, step):
    """By a margin that rounding cannot explain, in too many channels for a stray conversion."""
    off = ~((got - due).abs() <= step * due.abs() + step / 2 * due.square().mean().sqrt())
    return not got.isfinite().all() or off.float().mean() > 0.08


def first_fault(target, fields):
    engine, _, kernel = target.partition("/compress-")
    case, first = SimpleNamespace(**fields), fields["steps"][0]
    first = SimpleNamespace(**{name: tensor.to(DEVICE) for name, tensor in first.items()})
    case.places, case.length = case.max_requests + 1, len(first.cos_sin)
    is_v4, is_fp4 = case.ratio > 2, engine == "sglang" and case.ratio <= 2
    calls = {"vllm": (vllm_v41, vllm_v4), "sglang": (sglang_v41, sglang_v4)}[engine][is_v4]
    step, cache = (sglang_torch if kernel == "torch" else calls)(kernel, case, first), None
    if case.pool:
        skipped, stride = case.pool["first_page"], case.pool["page_stride"]
        pages, size, record = first.cache.shape
        memory = torch.empty((skipped + pages) * stride, dtype=torch.uint8, device=DEVICE)
        cache = memory.as_strided((skipped + pages, size, record), (stride, record, 1))
        cache[skipped:] = first.cache
    held = {}
    for number, (staged, recipe) in enumerate(zip(case.steps, case.recipes, strict=True), 1):
        count = sum(chunk["tokens"] for chunk in recipe["chunks"]) + recipe["padding"]
        rows = {n: staged[n][:count].to(DEVICE) for n in ("kv", "gate", "positions", "requests")}
        t = SimpleNamespace(**rows, phase=recipe["phase"], ids=rows["requests"].long() + 1)
        t.query_start_loc = staged["query_start_loc"].to(DEVICE)
        t.slots = staged["slots"][:count].to(DEVICE) if case.pool else t.ids - 1
        t.fused = torch.cat((t.kv, t.gate)[: 1 + (case.ratio > 1)], 1)
        untouched = case.pool and cache[skipped:].clone()
        returned = step(t, cache)
        torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        batch = zip(t.requests.tolist(), t.positions.tolist(), t.slots.tolist(), strict=True)
        for row, (place, position, slot) in enumerate(batch):
            tokens = held.setdefault(place, [])
            tokens[position:] = [torch.stack((staged["kv"][row], staged["gate"][row]))]
            if slot < 0 or (position + 1) % case.ratio:
                continue
            latent, due = entry_of(tokens, case, first)
            due, seen = hadamard(due) if target == "sglang/compress-indexer" else due, []
            if kernel == "torch":
                seen.append((returned[row].cpu(), due, 0.4))
            elif returned is not None:
                seen.append((returned[row].cpu(), due if is_v4 else latent, 0.02))
            if case.pool:
                format = case.pool["format"]
                record = record_at(cache, format, slot)
                seen.append((decoded(format, *record), due, 0.4 if is_fp4 else 0.07))
                before = record_at(untouched, format, slot - skipped * size)
                torch._foreach_copy_(list(before), list(record))
            if any(is_off(*each) for each in seen):
                return f"step {number}, row {row}: a wrong entry"
        if case.sink_slot and not skipped:
            sinks = (list(record_at(each, case.pool["format"], 0)) for each in (untouched, cache))
            torch._foreach_copy_(*sinks)
        if case.pool and not untouched.equal(cache[skipped:]):
            return f"step {number}: a write outside its slots"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
