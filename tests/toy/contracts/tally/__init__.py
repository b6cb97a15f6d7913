"""A toy kernel: each row adds its values to its slot's totals, and returns the new totals."""

from dataclasses import dataclass

from pytest_dsv4.contracts.kernel import Kernel, Reads, Returns, Updates
from pytest_dsv4.core.conditions import KernelCase
from pytest_dsv4.core.pictures import Picture
from pytest_dsv4.core.validation import first_breach


@dataclass(frozen=True)
class TallyCase(KernelCase):
    rows: int
    steps: tuple[int, ...]
    """A salt for each."""
    gap: int = 0
    seed: int = 0

    @property
    def slots(self):
        return 4 * self.rows + 1

    def describe(self):
        return repr(self)

    def picture(self):
        return Picture("The batch")


def refusal(case, target):
    rows, dense = target.keywords.takes_rows(case.rows), target.keywords.contiguous
    return first_breach({f"{case.rows} rows": not rows, "a gap": case.gap and dense})


KERNEL = Kernel(
    "tally",
    TallyCase,
    {
        "values": Reads("rows 4", "int8", 99, strides=lambda c: (4 + c.gap, 0), far_apart=True),
        "slots": Reads("rows", "int64", planned=True),
        "totals": Updates("slots 4", "int32"),
    },
    refusal,
    returns={"sums": Returns("rows 4", "floats")},
    row_inputs=("values", "slots"),
)
CONTRACT = KERNEL.contract()
