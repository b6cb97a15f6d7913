"""A fork of vLLM that claims device query lengths on every GPU, and changes nothing else."""

from vllm.v1.attention.backends.mla import indexer

from pytest_dsv4.adapters.vllm.builder import builder_targets


class Builder(indexer.DeepseekV32IndexerMetadataBuilder):
    pass


class Backend(indexer.DeepseekV32IndexerBackend):
    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls):
        return True


TARGETS = builder_targets(Builder, Backend, prefix="fork")
