"""The shapes and inputs of real callers reach a target, unless it has ruled them out."""

import collections

import pytest
import torch
from generating import all_cases, searched

import pytest_dsv4 as dsv4
from pytest_dsv4 import testing
from pytest_dsv4.contracts.attention import controls as attention
from pytest_dsv4.contracts.attention.cases import AttentionCase, Row
from pytest_dsv4.contracts.metadata import controls as metadata
from pytest_dsv4.contracts.metadata import variants as metadata_variants
from pytest_dsv4.contracts.metadata.strategies import example
from pytest_dsv4.core.clauses import Scope, clauses_of
from pytest_dsv4.core.declaring import declared


def attention_cases(**limits):
    def attend(q, kv, paged_kv, indices): ...

    target = declared(dsv4.target("attention", **limits)(attend))
    return [(clause.id, case) for clause, case in all_cases(target, "cuda", 12)]


def test_new_shapes_come_only_in_new_clauses():
    cases = attention_cases()
    assert {1, 2, 4} <= {case.heads for _, case in cases}
    assert {1152, 8192} <= {case.k for _, case in cases}
    assert 32 in {case.page_size for _, case in cases}
    assert max(case.tokens for _, case in cases) > 2048
    new = {
        clause.partition(".")[2]
        for clause, case in cases
        if case.heads < 8 or case.k > 2048 or case.page_size == 32 or case.tokens > 256
    }
    assert new <= {"few-heads", "long-rows", "page-sizes", "prefill-tokens", "bounds", "own-memory"}


@dsv4.target("attention")
def one_cache(q, paged_kv, indices, format): ...


@dsv4.target("attention")
def two_caches(q, paged_kv, indices, format, extra_paged_kv, extra_indices, extra_format): ...


@dsv4.target("metadata")
def tabled(seq_lens, block_table, block_size): ...


FP8_RECORDS = {"v4.1-split", "v4.1-whole"}
FP4_RECORDS = {"v4.1-fp4-split", "v4.1-fp4-whole"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("clause", "target", "field", "shapes"),
    [
        ("attention.few-heads", one_cache, "heads", {1, 2, 4}),
        ("attention.long-rows", one_cache, "k", {1152, 4096, 8192, 8320}),
        ("attention.long-rows", two_caches, "k", {1152, 4096, 8192, 8320}),
        ("attention.page-sizes", one_cache, "page_size", {32, 128}),
        ("attention.page-sizes", two_caches, "page_size", {32, 128}),
        ("attention.v41-records", two_caches, "format", FP8_RECORDS | FP4_RECORDS),
        ("metadata.block-sizes", tabled, "block_size", {64, 128}),
    ],
)
def test_a_search_comes_to_each_single_shape_in_19_of_20_seeds(
    clause, target, field, shapes, device
):
    """A kernel with a path for each shape may be wrong in only one."""
    scope = Scope(declared(target), device, "ci")
    missed = collections.Counter()
    for seed in range(20):
        cases = searched(clauses_of(scope.target.contract)[clause], scope, seed)
        caches = (
            cache for case in cases for cache in (case, getattr(case, "extra", None)) if cache
        )
        missed.update(shapes - {getattr(cache, field) for cache in caches})
    assert max(missed.values(), default=0) <= 1, missed


def test_a_limit_is_honoured_even_where_it_repeats_the_default():
    names = ("heads", "k", "page_sizes", "max_rows")
    limits = {name: getattr(declared(attention.attends_64_tokens).keywords, name) for name in names}
    for _, case in attention_cases(**limits, huge_caches=False):
        assert case.given_heads in limits["heads"]
        assert case.k in limits["k"]
        assert case.page_size in (0, *limits["page_sizes"])
        assert case.tokens <= 256
        assert not case.first_slot


def test_an_older_targets_own_parameters_are_not_taken_for_later_inputs():
    def select(scores, out, workspace=b"mine", next_m=2, next_n=None): ...

    assert declared(dsv4.target("topk")(select)).inputs == {"scores", "out", "next_n"}


def judged(case, target):
    for result in testing.trial(case, target).eager():
        result.expect_right()


@pytest.mark.parametrize(
    ("control", "heads", "k", "page_size"),
    [
        *((attention.heads_in_whole_eights, heads, 128, 0) for heads in (1, 2, 4)),
        (attention.long_rows_in_whole_512s, 8, 1152, 0),
        (attention.room_for_4096_keys, 8, 8192, 0),
        (attention.pages_of_32_taken_for_64, 8, 128, 32),
    ],
)
def test_the_shapes_of_public_reports_show_their_controls(control, heads, k, page_size):
    paged = {"page_size": page_size, "page_stride": 584 * page_size, "names_ends": True}
    with pytest.raises(dsv4.Violation):
        judged(AttentionCase(1, heads, k, k + k // 4, ((Row(k, k),),), **paged), control)


def test_one_token_can_name_slot_4194304():
    @dsv4.target("attention")
    def wraps(q, kv, indices):
        assert (indices[0, 0], kv.stride(0)) == (4194304, 512)
        first = indices[0, 0] * (512 if wrapping else torch.tensor([512]))
        return kv.flatten()[first + torch.arange(512)].expand_as(q).clone()

    case = AttentionCase(1, 8, 128, 256, ((Row(1, 128),),), names_ends=True, first_slot=2**22)
    wrapping = False
    judged(case, wraps)
    wrapping = True
    with pytest.raises(dsv4.Violation, match="slot 4194304 should count most"):
        judged(case, wraps)


def test_tokens_that_data_parallelism_adds_get_lengths():
    case = example(2, ([10], [2], 4))
    (result,) = testing.trial(case, metadata_variants.uniform_then_zeros).eager()
    result.expect_right()
    assert result.context_lens == [9, 10, 0, 0]
    with pytest.raises(dsv4.Violation, match="2 context lengths for 4 tokens"):
        judged(case, metadata.no_lengths_for_added_tokens)


def test_a_right_target_that_converts_a_huge_cache_is_not_blamed(repo):
    repo.targets(
        """
        from pytest_dsv4.contracts.attention.controls import in_torch

        @dsv4.target("attention")
        def converts(q, kv, indices, scale):
            return in_torch(q, kv.double(), indices, scale)

        @dsv4.target("topk")
        def greedy(out):
            torch.empty(2**50)
        """
    )
    repo.check("attention.huge-offsets or zero-length")
    converts, greedy = repo.report()["results"]
    assert (converts["outcome"], greedy["outcome"]) == ("not-run", "error")
    assert "gigabytes of its own" in converts["detail"]
