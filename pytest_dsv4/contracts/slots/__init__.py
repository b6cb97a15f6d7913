"""The cache slots that each token attends to.

Place p of request r lies in slot `table[r, p // page_size] * page_size + p % page_size`. A token's
places are its row of `indices`, or its window, or both, each through a table of its own.
"""

from pytest_dsv4.contracts.kernel import Form, Kernel, Reads, Returns
from pytest_dsv4.contracts.slots.cases import SlotsCase
from pytest_dsv4.contracts.slots.limits import SlotsKeywords, refusal, shapes_of


def _table(width: str, when: str) -> Reads:
    return Reads(
        f"rows {width}",
        "int32",
        strides=lambda case: (getattr(case, width) + 3 * case.strided, 0),
        planned=True,
        when=lambda case: getattr(case, when),
    )


def _in_order(case: SlotsCase) -> bool:
    return not case.shuffled


KERNEL = Kernel(
    "slots",
    SlotsCase,
    {
        "indices": Reads(
            "tokens k",
            "int32",
            strides=lambda case: (case.k + 64 * case.strided, 0),
            when=lambda case: case.k,
        ),
        "lengths": Reads("tokens", "int32", planned=True, when=lambda case: case.k),
        "requests": Reads("tokens", "int32", planned=True),
        "positions": Reads("tokens", "int64", planned=True),
        "live": Reads("tokens", "bool", True, planned=True),
        "block_table": _table("width", when="width"),
        "window_table": _table("window_width", when="has_both"),
        "window_starts": Reads("rows", "int32", planned=True, when=lambda case: case.has_starts),
        "seq_lens": Reads("rows", "int32", planned=True, when=_in_order),
        "query_start_loc": Reads("boundaries", "int32", planned=True, when=_in_order),
        "query_start_loc_cpu": Reads(
            "boundaries", "int32", planned=True, on_host=True, when=_in_order
        ),
    },
    refusal,
    returns={
        "slots": Returns(
            None,
            "integers",
            kept=True,
            form=Form(lambda _: ("int32",), rows_apart=True, alignment=16),
        ),
        "counts": Returns("tokens", "integers", kept=True, form=Form(lambda _: ("int32",))),
    },
    fixed={
        "page_size": lambda case: case.page_size,
        "k": lambda case: case.k,
        "window": lambda case: case.window,
        "compress_ratio": lambda case: case.compress_ratio,
        "draft_block": lambda case: case.draft_block,
        "num_tokens": lambda case: case.tokens,
    },
    features=(
        "indices",
        "lengths",
        "window",
        "window_table",
        "window_starts",
        "draft_block",
        "live",
    ),
    keywords=SlotsKeywords,
    shapes_of=shapes_of,
    shapes_in=lambda case: {
        "page_sizes": (case.page_size,),
        **({"k": (case.k,), "compress_ratios": (case.compress_ratio,)} if case.k else {}),
        **({"windows": (case.window,)} if case.window else {}),
    },
    rows="tokens",
    exact=True,
)
CONTRACT = KERNEL.contract()
