"""The choice between FlashInfer's native SM120 decode kernel and the path padded to 64 heads.

On every shape of FlashInfer's dispatch table, and judged only on the inputs that it names, a target

- never raises,
- never says native for what that shape does not serve, or past its token limit,
- says native for the dedicated widths that it does serve. A cautious no is legal for the rest.

Each shape has a clause of its own, so that a report shows which releases a reader survives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from hypothesis import strategies as st

from pytest_dsv4.contracts.dispatch.cases import DispatchCase, Question, Shape
from pytest_dsv4.contracts.dispatch.limits import installed
from pytest_dsv4.contracts.dispatch.strategies import OVERRIDDEN, Asking, grid, repeated
from pytest_dsv4.core.clauses import Clause, Level, allows, claims, clause, feature, takes

if TYPE_CHECKING:
    from pytest_dsv4.contracts.dispatch.trial import DispatchTrial

STUBS = allows("stubs")


def on(shape: Shape, level: Level) -> Callable[[Callable[[DispatchTrial], None]], Clause]:
    name = f"dispatch.{shape.replace('_', '-')}"
    needs = [installed if shape == "installed" else STUBS]
    return clause(name, level, cases=Asking(shape), pinned=grid(shape), needs=needs)


# The shapes of real releases


@on("module_absent", "required")
def module_absent(dispatch: DispatchTrial) -> None:
    """With no SM120 module, as in FlashInfer 0.6.12, the answer is padded."""
    dispatch.expect_legal_answers()


@on("early_pair_table", "required")
def early_pair_table(dispatch: DispatchTrial) -> None:
    """On the table of 0.6.16, which lacks two top-k widths, native is said only for its pairs."""
    dispatch.expect_legal_answers()


@on("pair_table", "required")
def pair_table(dispatch: DispatchTrial) -> None:
    """On the table of 0.6.18, native is said for its pairs, up to the token limit."""
    dispatch.expect_legal_answers()


@on("contains_envelope", "required")
def contains_envelope(dispatch: DispatchTrial) -> None:
    """The table of 0.7.0, which cannot be iterated, is read without an exception."""
    dispatch.expect_legal_answers()


@on("iterable_envelope", "required")
def iterable_envelope(dispatch: DispatchTrial) -> None:
    """The table of 0.7.1 and later is taken for what it contains, not for what it iterates."""
    dispatch.expect_legal_answers()


@on("installed", "required")
def on_installed(dispatch: DispatchTrial) -> None:
    """The answers agree with the table of the FlashInfer that is installed."""
    dispatch.expect_legal_answers()


@clause(
    "dispatch.drift",
    "required",
    cases=lambda scope: st.just(DispatchCase("installed", ())),
    needs=[installed],
)
def drift(dispatch: DispatchTrial) -> None:
    """The installed FlashInfer behaves as one of the stubs does, so their verdicts apply to it."""
    dispatch.expect_a_matching_stub()


# Broken shapes


@on("no_flashinfer", "required")
def no_flashinfer(dispatch: DispatchTrial) -> None:
    """With no FlashInfer at all, the answer is padded."""
    dispatch.expect_legal_answers()


@on("import_raises", "hardened")
def import_raises(dispatch: DispatchTrial) -> None:
    """If importing FlashInfer raises, whatever the exception, the answer is padded."""
    dispatch.expect_legal_answers()


@on("no_attribute", "hardened")
def no_attribute(dispatch: DispatchTrial) -> None:
    """If the module has no table, the answer is padded."""
    dispatch.expect_legal_answers()


@on("no_max_heads", "hardened")
def no_max_heads(dispatch: DispatchTrial) -> None:
    """With no `_DECODE_MAX_HEADS`, the answer is padded unless the envelope admits the pair."""
    dispatch.expect_legal_answers()


@on("predicate_raises", "hardened")
def predicate_raises(dispatch: DispatchTrial) -> None:
    """If asking the envelope raises, the answer is padded."""
    dispatch.expect_legal_answers()


@on("table_of_triples", "hardened")
def table_of_triples(dispatch: DispatchTrial) -> None:
    """If the table's entries do not unpack as pairs, the answer is padded."""
    dispatch.expect_legal_answers()


# Claims


@clause(
    "dispatch.reads-once",
    "claimed",
    cases=repeated("pair_table", "iterable_envelope"),
    needs=[claims("reads_once"), STUBS],
    weight=0.125,
)
def reads_once(dispatch: DispatchTrial) -> None:
    """FlashInfer is read for one question, and that reading serves all the others."""
    dispatch.expect_one_read()


@clause(
    "dispatch.padded-override",
    "claimed",
    cases=Asking("pair_table", OVERRIDDEN),
    pinned=lambda scope: [
        DispatchCase("pair_table", tuple(Question(16, force_padded=f) for f in (None, True, False)))
    ],
    needs=[feature("force_padded"), STUBS],
)
def padded_override(dispatch: DispatchTrial) -> None:
    """The override wins over a table that serves the widths, and is off unless it is set."""
    dispatch.expect_legal_answers()


@clause(
    "dispatch.logs-once",
    "claimed",
    cases=repeated("pair_table", "contains_envelope", "module_absent"),
    pinned=lambda scope: [
        DispatchCase(shape, (Question(8), Question(8, 2)))
        for shape in ("contains_envelope", "module_absent")
    ],
    needs=[claims("logger"), takes("num_heads"), STUBS],
    weight=0.125,
)
def logs_once(dispatch: DispatchTrial) -> None:
    """One line is logged for each head count, with its path and the shape that was read."""
    dispatch.expect_one_line_for_each_head_count()
