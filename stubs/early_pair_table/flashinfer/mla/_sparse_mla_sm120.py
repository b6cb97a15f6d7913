_DECODE_MAX_TOKENS = 64
_DECODE_DSV4_DISPATCH = frozenset(
    (heads, topk) for heads in (8, 16, 32, 64, 128) for topk in (128, 512, 1024)
)
