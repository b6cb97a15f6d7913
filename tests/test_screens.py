"""The kernels that stand in for torch on a GPU agree with it. Here they are interpreted."""

import itertools
import random
import subprocess
import sys
from typing import get_args

import pytest
import torch

from pytest_dsv4.contracts.buffers import Buffers
from pytest_dsv4.contracts.topk import KERNEL, fused_values, screen, values
from pytest_dsv4.contracts.topk.cases import Junk, Place, Row, Scores, TopkCase
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.harness.run import fused_bits
from pytest_dsv4.harness.run import screen as spans
from pytest_dsv4.harness.run.bits import SALT_STEP, as_integers, mix
from pytest_dsv4.harness.run.guards import Guarded

CPU = torch.device("cpu")


def same_scores(device, dtype):
    chance = random.Random(0)
    for scores, junk in zip(get_args(Scores), itertools.cycle(get_args(Junk))):
        lengths = (1, 0, -3, 700, 1024, 1541, 2049, 2600)
        rows = tuple(
            Row(
                chance.choice(lengths[3:] if place else lengths),
                scores,
                *chance.choices((0, 1, 100, 900), k=2),
                place or "scattered",
                chance.choice((0, 3, 1500)),
                chance.choice((0, -52, 53)) * (scores in ("spread", "signed")),
            )
            for place in (*get_args(Place), None)
        )
        case = TopkCase(8, 4100, 4111, 2500, (rows,), dtype, junk, windows=True, batch=7)
        due, got = (Buffers(KERNEL, case, where).staged for where in (CPU, device))
        values.stage_rows(case, 0, 0xFEDCBA98, due)
        fused_values.stage_rows(case, 0, 0xFEDCBA98, got)
        for name in due:
            assert as_integers(got[name]).cpu().equal(as_integers(due[name])), (name, case)


def same_selections(device, dtype):
    chance, verdicts = random.Random(0), []
    torch.manual_seed(0)
    for number in range(120):
        width, k = chance.choice([(9, 4), (9, 4), (40, 16), (1500, 1100), (33000, 5)])
        scores = torch.randint(-3, chance.choice((3, 200)), (2, width)).to(getattr(torch, dtype))
        scores[scores == -3], scores[scores == 2] = -torch.inf, torch.inf if number % 4 else 2
        starts = torch.tensor([0, chance.choice((0, 2))], dtype=torch.int32)
        counts = torch.tensor([width - 2, chance.choice((0, 3, k, width - 2))], dtype=torch.int32)
        out = torch.full((2, k), -1, dtype=torch.int32)
        for row, (start, count) in enumerate(zip(starts, counts, strict=True)):
            out[row, : min(k, count)] = scores[row, start:][:count].topk(min(k, count)).indices
        row, slot = chance.randrange(2), chance.randrange(k)
        count = int(counts[row])
        if number % 3:
            others = (-1, -2, count, count - 1, int(out[row, slot - 1]), chance.randrange(width))
            out[row, slot] = chance.choice(others)
        try:
            Selection(scores, starts, counts, out).expect_exact()
            verdicts.append(True)
        except Violation:
            verdicts.append(False)
        given = (each.to(device) for each in (scores, starts, counts, out))
        assert screen.is_exact(*given) == verdicts[-1], (scores, starts, counts, out)
    assert 40 < sum(verdicts) < 80


def same_strays(device, dtype):
    dtype = {"float32": torch.float32, "bfloat16": torch.uint8}[dtype]
    for writable, scratch, stride in [(False, False, 7), (True, False, 5), (False, True, 7)]:
        buffer = Guarded("x", (3, 5), dtype, device, 1, stride, writable)
        buffer.scratch, whole = scratch, buffer.wholes[1]
        for at in (0, 9, 4095, 4096, 4110, 4111, 4116, 4117, 4124, len(whole) - 1):
            buffer.publish()
            whole[at] = 2
            assert spans.all_equal(buffer.protected_spans(), device) != buffer.protected()[at]


def same_mix(device, dtype):
    words = torch.tensor([0, 1, -5, 2**31, 2**32 - 1, 2**40 + 3]).repeat(400, 1).T
    salt = {"float32": 0, "bfloat16": 2**32 + 700}[dtype]
    got = fused_bits.mix(words.to(device), salt * SALT_STEP % 2**32)
    assert got.cpu().equal(mix(words, salt))
    assert got[:, 0].tolist() == [mix(word, salt) for word in words[:, 0].tolist()]


CHECKS = [same_mix, same_scores, same_selections, same_strays]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("check", CHECKS)
def test_in_the_interpreter(interpreter, check, dtype):
    check(CPU, dtype)


def test_a_row_with_nan_is_left_to_the_oracle(interpreter):
    scores, zero = torch.tensor([[3.0, torch.nan, 1.0]]), torch.zeros(1, dtype=torch.int32)
    assert not screen.is_exact(scores, zero, zero + 3, zero[:, None])
    assert screen.is_exact(scores, zero, zero + 1, zero[:, None])


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    for check, dtype in itertools.product(CHECKS, ("float32", "bfloat16")):
        check(torch.device("cuda"), dtype)
