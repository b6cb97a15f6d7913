"""vLLM's own builder, on each of its paths, and feeding its top-k."""

from pytest_dsv4.adapters.vllm import topk
from pytest_dsv4.adapters.vllm.builder import builder_targets
from pytest_dsv4.core.pipelines import pipeline

native, uniform, flattened, sm100 = builder_targets()

native_persistent = pipeline(native, topk.Persistent, name="vllm/native+persistent")
flattened_persistent = pipeline(flattened, topk.Persistent, name="vllm/flattened+persistent")
