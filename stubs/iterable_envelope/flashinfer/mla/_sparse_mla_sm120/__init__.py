from collections.abc import Iterator

_DECODE_MAX_TOKENS = 64


class _Envelope:
    def __contains__(self, pair: object) -> bool:
        match pair:
            case tuple((int(heads), int(topk))):
                return 0 < heads <= 128 and topk > 0
        return False

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter([(8, 1), (16, 1), (32, 1), (64, 1), (128, 1)])


_DECODE_DSV4_DISPATCH = _Envelope()
