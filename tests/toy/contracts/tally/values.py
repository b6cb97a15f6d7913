import torch

from pytest_dsv4.harness.run.bits import mix


def stage(case, step, staged):
    """Row i names one of the slots 4i + 1 to 4i + 4, so no two rows meet."""
    cells = torch.arange(case.rows * 4, device=staged["slots"].device).view(case.rows, 4)
    noise = mix(cells, mix(case.seed, case.steps[step]))
    staged["values"].copy_(noise % 50 + 1)
    staged["slots"].copy_(cells[:, 1] + (noise[:, 0] >> 8) % 4)
    staged["totals"].fill_(7)
