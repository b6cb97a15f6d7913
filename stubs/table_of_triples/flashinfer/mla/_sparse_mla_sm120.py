_DECODE_MAX_TOKENS = 64
_DECODE_DSV4_DISPATCH = frozenset((heads, 512, "sm121") for heads in (8, 16, 32, 64, 128))
