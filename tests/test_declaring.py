"""The `target` decorator: what it accepts, and what it says when it does not."""

import pytest
import torch

import pytest_dsv4 as dsv4
from pytest_dsv4.core.declaring import declaration
from pytest_dsv4.core.errors import BadInput


def declared(code=None, **keywords):
    def plain(scores, lengths, out): ...

    return declaration(dsv4.target("topk", **keywords)(code or plain))


def test_the_function_is_returned_and_names_the_target():
    def my_topk(out):
        return 7

    assert dsv4.target("topk")(my_topk) is my_topk
    assert declaration(my_topk).name == "my_topk"


def test_naming_an_optional_input_turns_its_feature_on_and_keywords_override_that():
    def paged(out, row_starts, page_table): ...

    assert declared().features == set()
    assert declared(paged).features == {"row_starts", "page_table"}
    assert declared(paged, features=()).features == set()
    assert declared(paged, features=(), requires="page_table").features == {"page_table"}


def test_keywords_load_as_people_type_them():
    keywords = declared(k=512, dtypes=[torch.float32], devices="cuda", page_sizes={1}).keywords
    assert (keywords.k, keywords.dtypes, keywords.devices) == ((512,), ("float32",), ("cuda",))


def test_a_parameter_with_a_default_is_the_authors_own():
    assert declared(lambda out, block=128: None).inputs == {"out"}


def test_a_class_names_inputs_in_three_methods_and_a_subclass_is_no_target():
    class Planned:
        def __init__(self, k): ...
        def plan(self, lengths): ...
        def __call__(self, out): ...

    assert declared(Planned).inputs == {"k", "lengths", "out"}
    assert declaration(type("Subclass", (Planned,), {})) is None


class TensorInInit:
    def __init__(self, scores): ...
    def __call__(self, out): ...


def generator(out):
    yield


@pytest.mark.parametrize(
    ("code", "keywords", "message"),
    [
        (
            lambda lenghts: None,
            {},
            r"unknown input 'lenghts' \(did you mean 'lengths'\?\); valid: sc",
        ),
        (lambda row_start=None: None, {}, "did you mean 'row_starts'"),
        (lambda **inputs: None, {}, "inputs are passed by name"),
        (TensorInInit, {}, "__init__: unknown input 'scores'; valid: k, max_seq_len"),
        (type("Idle", (), {}), {}, "needs a __call__"),
        (generator, {}, "plain function or a class"),
        (None, {"max_row": 3}, "unknown keyword 'max_row'.*valid: alignment, capturable"),
        (None, {"devices": ("gpu",)}, "devices must be a device type of torch's.*got 'gpu'"),
        (None, {"dtypes": torch.float16}, "valid: float32, bfloat16"),
        (None, {"k": "512"}, "k must be a whole number, got '512'"),
        (None, {"k": ()}, "each k must be 1 to 8192"),
        (None, {"repeatable": "no"}, "repeatable must be True or False"),
        (None, {"alignment": 24}, "alignment must be"),
        (None, {"requires": "pages"}, "unknown feature 'pages'.*valid: row_starts, page_table"),
        (None, {"requires": "page_table"}, "does not take that input"),
        (None, {"name": "two\nlines"}, "one line"),
    ],
)
def test_a_wrong_declaration_names_its_cause(code, keywords, message):
    with pytest.raises(BadInput, match=message):
        declared(code, **keywords)


def test_a_wrong_or_missing_contract_is_named():
    with pytest.raises(BadInput, match=r"unknown contract 'top_k' .*valid: .*topk"):
        dsv4.target("top_k")(lambda out: None)
    with pytest.raises(BadInput, match="takes a contract first"):
        dsv4.target(lambda out: None)
