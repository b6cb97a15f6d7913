"""vLLM's own kernels, feeding one another as they do on SM90."""

from pytest_dsv4.adapters.vllm import attention, gather, indexer, metadata, slots, store, topk
from pytest_dsv4.core.pipelines import pipeline

_DECODE = (
    metadata.flattened,
    indexer.DeepGemmPaged,
    topk.Persistent,
    slots.GlobalTopk,
    attention.flashmla_decode,
)

layer = pipeline(store.window, *_DECODE, name="vllm/layer")
layer_on_new_keys = pipeline(store.keys, *_DECODE, name="vllm/layer-keys")

window_trip = pipeline(store.window, gather.cutedsl, name="vllm/store-window+gather")
compressed_trip = pipeline(store.compressed, gather.V41Triton, name="vllm/store-compressed+gather")
