"""A store feeding a gather, inside one graph.

Any writer works with any reader that names the same format. The verdict blames the side that
departs from it.
"""

from __future__ import annotations

from pytest_dsv4.contracts.roundtrip.strategies import in_each_format, stages_fit, trips
from pytest_dsv4.contracts.standard import in_a_graph, rule
from pytest_dsv4.core.clauses import graphs

formats = rule(
    "roundtrip.formats",
    "required",
    """What the store wrote, the gather reads back, in each format that both name.

    Sent by vLLM's `_forward_prefill`, which gathers the tokens that the layer has just stored.
    """,
    run=in_a_graph,
    cases=trips,
    pinned=in_each_format,
    needs=[graphs, stages_fit],
    weight=0.5,
)
