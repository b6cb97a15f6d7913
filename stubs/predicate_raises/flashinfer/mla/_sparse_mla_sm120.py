_DECODE_MAX_TOKENS = 64
_DECODE_MAX_HEADS = 128


class _Envelope:
    min_topk = 1

    def __contains__(self, pair: object) -> bool:
        raise RuntimeError("the envelope needs a GPU to answer")


_DECODE_DSV4_DISPATCH = _Envelope()
