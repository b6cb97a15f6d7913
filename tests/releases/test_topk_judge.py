"""A second opinion counts only if it names each fault, and passes a right result."""

import math

import pytest
import torch
from topk_judge import UNWRITTEN, Judge

WINDOWS = [[5.0, 1.0, 3.0, 3.0, 9.0], [-math.inf, 2.0], [], [math.nan, 1.0, 2.0, 3.0]]
RIGHT = [[4, 0, 2], [0, 1, -1], [-1, -1, -1], [0, -1, 1]]
PAGES = torch.tensor([[7, 2, 11], [5, 9, 1], [3, 4, 6], [10, 8, 12]])


def fault(results, paged):
    results = torch.tensor(results)
    if paged:
        pages = PAGES.expand(len(results), -1, -1).gather(2, results.clamp(min=0) // 2)
        results = torch.where(results < 0, results, pages * 2 + results % 2)
    return judge(paged).fault(results)


def judge(paged):
    return Judge([torch.tensor(window) for window in WINDOWS], 3, *(PAGES, 2) * paged)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("row", "picks", "seen"),
    [
        (0, [3, 4, 0], None),
        (0, [4, 0, 1], "row 0: wrong set"),
        (0, [4, 0, 0], "row 0: index repeated"),
        (0, [4, 0, 5], "row 0: index out of range"),
        (1, [1, -1, -1], "row 1: slots left empty"),
        (1, [0, 1, UNWRITTEN], "row 1: slots unwritten"),
        (2, [0, -1, -1], "row 2: index out of range"),
        (2, [-2, -1, -1], "row 2: index out of range"),
        (3, [1, 1, 2], "row 3: index repeated"),
    ],
)
def test_one_changed_row_in_a_later_call(paged, row, picks, seen):
    assert fault([RIGHT, [*RIGHT[:row], picks, *RIGHT[row + 1 :]]], paged) == seen


def test_a_place_on_another_rows_page_is_out_of_range():
    results = torch.tensor([[[22, 14, 10], [10, 11, -1], [-1] * 3, [-1] * 3]])
    assert judge(paged=True).fault(results) == "row 0: index out of range"
