from pytest_dsv4.contracts.tally import KERNEL, TallyCase

from pytest_dsv4.contracts.drawing import drawn
from pytest_dsv4.contracts.standard import Cases, standard_clauses


def cases(rows=(2, 3, 9), steps=1, gap=0, weight=1):
    def case(drawing):
        count, salts = drawing.pick(*rows), tuple(drawing.below(256) for _ in range(steps))
        return TallyCase(count, salts, gap, drawing.below(256))

    return Cases(lambda scope: drawn(case), weight=weight)


ONE_STEP = ("leaves-inputs", "current-stream", "repeatable")
TWO_STEPS = ("reused-buffers", "graph-replay", "replay-bits", "independent-rows")
STANDARD = standard_clauses(
    KERNEL,
    {
        **dict.fromkeys(ONE_STEP, cases()),
        **dict.fromkeys(TWO_STEPS, cases(steps=2)),
        "no-rows": cases(rows=(0,)),
        "strides": cases(gap=3),
        "huge-offsets": cases(rows=(9,), gap=2**28, weight=0.002),
        "unsigned-offsets": cases(rows=(17,), gap=2**28, weight=0.002),
    },
)
