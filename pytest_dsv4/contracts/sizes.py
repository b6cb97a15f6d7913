"""Whole numbers of pages, blocks and aligned strides."""


def units_for(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return units_for(size, unit) * unit
