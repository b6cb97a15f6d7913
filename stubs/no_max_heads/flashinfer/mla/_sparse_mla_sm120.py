_DECODE_MAX_TOKENS = 64


class _Envelope:
    min_topk = 1

    def __contains__(self, pair: object) -> bool:
        match pair:
            case tuple((int(heads), int(topk))):
                return 0 < heads <= 16 and topk > 0
        return False


_DECODE_DSV4_DISPATCH = _Envelope()
