"""The choice between FlashInfer's native SM120 decode kernel and the path padded to 64 heads.

On every shape of FlashInfer's dispatch table, and judged only on the inputs that it names, a target

- never raises,
- never says native for what that shape does not serve, or past its token limit,
- says native for the dedicated widths that it does serve. A cautious no is legal for the rest.

Each shape has a clause of its own, so that a report shows which releases a reader survives.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from hypothesis import strategies as st

from pytest_dsv4.contracts.dispatch.cases import DispatchCase, Question, Shape
from pytest_dsv4.contracts.dispatch.limits import installed
from pytest_dsv4.contracts.dispatch.strategies import OVERRIDDEN, Asking, grid, repeated
from pytest_dsv4.contracts.standard import rule
from pytest_dsv4.core.clauses import Clause, Level, allows, claims, clause, feature, takes

if TYPE_CHECKING:
    from pytest_dsv4.contracts.dispatch.trial import DispatchTrial

STUBS = allows("stubs")
SENT_BY = "Sent by SGLang's `MQALayer` on SM120, where that is what is installed."


def asking(dispatch: DispatchTrial) -> None:
    dispatch.expect_legal_answers()


def on(shape: Shape, level: Level, text: str) -> Clause:
    name = f"dispatch.{shape.replace('_', '-')}"
    needs = [installed if shape == "installed" else STUBS]
    text += f"\n\n{SENT_BY}" * (level == "required")
    return rule(name, level, text, asking, cases=Asking(shape), pinned=grid(shape), needs=needs)


# The shapes of real releases


module_absent = on(
    "module_absent",
    "required",
    "With no SM120 module, as in FlashInfer 0.6.12, the answer is padded.",
)

early_pair_table = on(
    "early_pair_table",
    "required",
    "On the table of 0.6.16, which lacks two top-k widths, native is said only for its pairs.",
)

pair_table = on(
    "pair_table",
    "required",
    "On the table of 0.6.18, native is said for its pairs, up to the token limit.",
)

contains_envelope = on(
    "contains_envelope",
    "required",
    "The table of 0.7.0, which cannot be iterated, is read without an exception.",
)

iterable_envelope = on(
    "iterable_envelope",
    "required",
    "The table of 0.7.1 and later is taken for what it contains, not for what it iterates.",
)

on_installed = on(
    "installed", "required", "The answers agree with the table of the FlashInfer that is installed."
)


@clause(
    "dispatch.drift",
    "required",
    cases=lambda scope: st.just(DispatchCase("installed", ())),
    needs=[installed],
)
def drift(dispatch: DispatchTrial) -> None:
    """The installed FlashInfer behaves as one of the stubs does, so their verdicts apply to it.

    Sent by SGLang's `MQALayer` on SM120, which reads whichever FlashInfer is installed.
    """
    dispatch.expect_a_matching_stub()


# Broken shapes


no_flashinfer = on("no_flashinfer", "required", "With no FlashInfer at all, the answer is padded.")

import_raises = on(
    "import_raises",
    "hardened",
    "If importing FlashInfer raises, whatever the exception, the answer is padded.",
)

no_attribute = on("no_attribute", "hardened", "If the module has no table, the answer is padded.")

no_max_heads = on(
    "no_max_heads",
    "hardened",
    "With no `_DECODE_MAX_HEADS`, the answer is padded unless the envelope admits the pair.",
)

predicate_raises = on(
    "predicate_raises", "hardened", "If asking the envelope raises, the answer is padded."
)

table_of_triples = on(
    "table_of_triples",
    "hardened",
    "If the table's entries do not unpack as pairs, the answer is padded.",
)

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
