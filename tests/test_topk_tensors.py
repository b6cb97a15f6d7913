"""A case expands to what its recipe says, and to the same bits everywhere."""

import hashlib
import math
from typing import get_args

import pytest
import torch
from generating import staged

from pytest_dsv4.contracts.topk.cases import Place, Row, Scores, TopkCase
from pytest_dsv4.contracts.topk.values import expand
from pytest_dsv4.harness.run.bits import as_integers


def scores_of(row):
    return expand(row, row.length, torch.tensor([12345]), "float32")[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_stored_cases_keep_their_bits(device):
    """Case files rely on this digest. If it changes, the case format has changed."""
    rows = tuple(
        Row(5000, kind, 100, 3000, place, start=3)
        for kind in get_args(Scores)
        for place in get_args(Place)
        if kind != "masked" and place != "blocks"  # stored/format-2 holds these
    )
    digest = hashlib.sha256()
    for dtype in ("float32", "bfloat16"):
        case = TopkCase(512, 5010, 5016, 5000, (rows, rows), dtype, "inf", True, 16, seed=7)
        for tensor in staged("topk", case, 1, device).values():
            digest.update(as_integers(tensor).cpu().numpy().tobytes())
    assert digest.hexdigest()[:16] == "920fbe3d300d7646"


@pytest.mark.parametrize("kind", ["spread", "signed", "huge", "tiny", "sunken", "close"])
def test_scores_are_distinct_and_finite_at_the_greatest_length(kind):
    scores = scores_of(Row(2**20, kind, above=100, band=20000))
    assert len(scores.unique()) == 2**20
    assert scores.isfinite().all()


def test_well_separated_scores_crowd_no_coarse_bin():
    scores = scores_of(Row(2**20))
    bins = scores.half().view(torch.int16) >> 8
    assert (bins == bins[scores.argsort(descending=True)[2047]]).sum() < 1024


def test_bands_hold_what_they_say():
    def ranked(kind):
        return scores_of(Row(5000, kind, above=100, band=3000)).sort(descending=True).values

    close = ranked("close")[100:3100]
    assert (close[-1], set(close.view(torch.int32).diff().tolist())) == (1, {-1})
    zeros = ranked("both-zeros")[100:3100]
    assert (zeros == 0).all()
    assert 1000 < zeros.signbit().sum() < 2000
    assert ranked("sunken")[100] < -65504 < 65504 < ranked("huge")[-1]
    assert 0 < ranked("tiny")[-1] < ranked("tiny")[0] < 2**-40
    assert (ranked("minus-inf")[100:] == -math.inf).all()
    assert ranked("nan").isnan().sum() == 4900
    assert abs(ranked("noise").mean()) < 0.1 < 1 < ranked("noise").std() < 1.3


@pytest.mark.parametrize(
    ("place", "winners"),
    [
        ("first", {0, 1, 2, 3}),
        ("last", {2046, 2047, 2048, 2049}),
        ("tile-edges", {0, 1023, 1024, 2047}),
    ],
)
def test_winners_lie_where_they_are_placed(place, winners):
    assert set(scores_of(Row(2050, place=place)).topk(4).indices.tolist()) == winners


def test_what_lies_outside_a_row_would_win():
    case = TopkCase(8, 100, 104, 100, ((Row(50, "huge", start=10),),), windows=True)
    row = staged("topk", case)["scores"].as_strided((104,), (1,))
    assert torch.cat((row[:10], row[60:])).min() > row[10:60].max()
