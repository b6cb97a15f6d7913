from pytest_dsv4 import target


@target("tally", name="reference/tally", repeatable=True, independent_rows=True)
def tally(values, slots, totals):
    return totals.index_add_(0, slots, values.int())[slots].float()
