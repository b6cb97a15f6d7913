"""The public query, which came with 0.7.0."""


class DecodeConfig:
    max_num_tokens = 64
    max_num_heads = 128
    min_topk = 1

    def supported_num_heads(self) -> tuple[int, ...]:
        return tuple(range(1, self.max_num_heads + 1))

    def supports_decode(self, num_heads: int, topk: int, *, num_tokens: int = 1) -> bool:
        fits = 0 < num_heads <= self.max_num_heads and num_tokens <= self.max_num_tokens
        return fits and topk >= self.min_topk


def supported_sparse_mla_sm120_configs() -> dict[str, DecodeConfig]:
    return {"dsv4": DecodeConfig()}
