import torch

from pytest_dsv4.contracts.oracles import Judged


def may_write(case, step, staged):
    nothing = torch.zeros_like(staged["totals"], dtype=torch.bool)
    return {"totals": nothing.index_fill_(0, staged["slots"], True)}


class judge(Judged):
    def __init__(self, call):
        self.inputs, self.got, self.when = call.inputs, call.outputs, call.when

    @property
    def outputs(self):
        return {"sums": self.got["sums"]}

    def expect_right(self):
        """Any value that rounds to the sum is right, so bits can differ."""
        due = self.inputs["totals"][self.inputs["slots"]] + self.inputs["values"]
        stored = self.got["totals"][self.inputs["slots"]]
        wrong = (self.got["sums"].round() != due) | (stored != due)
        self.blame_row(wrong.any(1), lambda row: f"the totals are not {due[row].tolist()}", "sum")
