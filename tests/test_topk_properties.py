"""What must hold of every case that the top-k clauses generate."""

import pytest
from generating import all_cases, generated

import pytest_dsv4 as dsv4
from pytest_dsv4.contracts.topk.limits import refusal
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.declaring import declaration

CLAUSES = clauses_of("topk")


def everything(**keywords):
    def select(scores, lengths, out, max_seq_len, row_starts, page_table, page_size, next_n): ...

    return declaration(dsv4.target("topk", ties="lowest", repeatable=True, **keywords)(select))


def five_lines(**keywords):
    def select(scores, lengths, out): ...

    return declaration(dsv4.target("topk", **keywords)(select))


TARGETS = {
    "everything": everything(),
    "five lines": five_lines(),
    "aligned": five_lines(alignment=1024, max_rows=32, dtypes="float32", k=(512, 1024)),
    "contiguous": everything(contiguous=True, requires=("page_table", "row_starts"), page_sizes=1),
    "narrow": everything(max_width=4100, max_rows=1, alignment=4096, min_width=2050),
    "extreme k": everything(k=(1, 8192), max_width=16384),
    "fussy": five_lines(
        negative_lengths=False, oversized_lengths=False, nan_scores=False, infinite_scores=False
    ),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TARGETS)
def test_cases_keep_to_the_limits_and_only_hardened_lengths_are_out_of_range(name, device):
    """Some released kernels wedge a GPU on such a length, so `-m "not hardened"` must be safe."""
    for clause, case in all_cases(TARGETS[name], device, 25):
        assert refusal(case, TARGETS[name]) is None, (clause.id, case.describe())
        out_of_range = any(case.count(row) != row.length for row in case.distinct_rows())
        about_lengths = clause.id == "topk.negative-length" or "length-past" in clause.id
        assert out_of_range == about_lengths, (clause.id, case.describe())
        assert clause.level == "hardened" or not about_lengths


def test_the_gpu_lane_reaches_128_rows_of_a_million_scores():
    cases = generated(CLAUSES["topk.wide-rows"], Scope(everything(), "cuda", "ci"), 400)
    assert any(case.rows == 128 and case.width == 2**20 for case in cases)
    assert any(case.rows == 1 for case in cases)


def test_every_cpu_run_reaches_wide_rows_and_large_batches():
    scope = Scope(five_lines(), "cpu", "smoke")
    for case in generated(CLAUSES["topk.wide-rows"], scope, 30):
        assert max(row.length for row in case.distinct_rows()) > 65536
    assert all(case.rows > 32 for case in generated(CLAUSES["topk.many-rows"], scope, 30))


def test_every_pinned_example_fits_a_target_with_no_limits():
    scope = Scope(everything(), "cuda", "ci")
    counts = {name: len(list(clause.pinned(scope))) for name, clause in CLAUSES.items()}
    without = {name.removeprefix("topk.") for name, count in counts.items() if not count}
    standard = {"bounds", "own-memory", "magnitudes"}
    assert without == {"huge-offsets", "unsigned-offsets", *standard}
    assert counts["topk.close-scores"] == 6
    assert counts["topk.long-short-long"] == 5
    assert counts["topk.under-load"] == 3


def test_huge_offsets_pass_two_to_the_31():
    for case in generated(CLAUSES["topk.huge-offsets"], Scope(everything(), "cuda", "soak"), 20):
        assert (case.rows - 1) * case.stride >= 2**31
