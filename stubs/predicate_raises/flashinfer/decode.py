"""vLLM looks for these names before it reads the table."""


def trtllm_batch_decode_sparse_mla_dsv4(*args: object, **kwargs: object) -> None:
    raise NotImplementedError("a stand-in has no kernels")


trtllm_batch_decode_with_kv_cache_mla = trtllm_batch_decode_sparse_mla_dsv4
