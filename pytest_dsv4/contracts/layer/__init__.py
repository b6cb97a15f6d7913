"""A layer's decode step in one graph: store, metadata, indexer, top-k, slots, attention."""

from pytest_dsv4.contracts.chain import Chain, Link
from pytest_dsv4.contracts.layer import links
from pytest_dsv4.contracts.layer.cases import LayerCase


def _to_attention(of: str) -> tuple[Link, ...]:
    """The picks name the compressed cache, which is the extra one where there are two."""

    def is_picked(case: LayerCase) -> bool:
        return bool(case.attention.extra) == bool(of)

    def is_stored(case: LayerCase) -> bool:
        return is_picked(case) and not case.stores_keys

    return (
        Link("store", "cache", "attention", f"{of}paged_kv", when=is_stored),
        Link("slots", "slots counts", "attention", f"{of}indices", links.listed, is_picked),
        Link("slots", "counts", "attention", f"{of}lengths", links.counted, is_picked),
    )


CHAIN = Chain(
    "layer",
    LayerCase,
    stages=("store", "metadata", "indexer", "topk", "slots", "attention"),
    links=(
        Link("store", "cache", "indexer", "paged_keys", when=lambda case: case.stores_keys),
        Link("metadata", "context_lens", "indexer", "lengths"),
        Link("metadata", "context_lens", "topk", "lengths"),
        Link("indexer", "scores", "topk", "scores", lambda s, case: links.fitted(s, case.width, 0)),
        Link("topk", "out", "slots", "indices"),
        Link("metadata", "context_lens", "slots", "lengths"),
        Link("metadata", "context_lens", "slots", "live", lambda n, _: n > 0),
        Link("metadata", "context_lens", "slots", "seq_lens", lambda n, c: n * c.compress_ratio),
        Link("metadata", "context_lens", "slots", "positions", links.positions),
        *_to_attention(""),
        *_to_attention("extra_"),
    ),
)
CONTRACT = CHAIN.contract()
