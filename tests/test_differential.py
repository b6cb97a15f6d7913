"""One set of kernels and expectations, on the repaired interpreter and on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from differential import formats, inputs, kernels
from differential.checks import CHECKS


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("group", CHECKS)
def test_the_interpreter_does_as_expected(group):
    faults = [kernels.fault(check, "cpu") for check in CHECKS[group]]
    assert not any(faults), "\n".join(filter(None, faults))


@pytest.mark.gpu
def test_so_does_a_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run(
        [sys.executable, "-m", "differential", "cuda"],
        cwd=Path(__file__).parent,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(run.stdout)  # in full, which the message of an assertion is not
    assert run.returncode == 0


@pytest.mark.parametrize("dtype", [*formats.FLOATS[:2], *formats.FP8])
@np.errstate(all="ignore")
def test_the_expected_rounding_is_torchs(dtype):
    values = kernels.operands_of(inputs.boundaries, "float32")[0]
    limited = values.clamp(*formats.limits(dtype)) if dtype in formats.FP8 else values
    expected = formats.from_tensor(limited.to(formats.torch_type(dtype)))
    np.testing.assert_array_equal(formats.fit(formats.from_tensor(values), dtype), expected)


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        ("a + b", 2.0, 2 + 2**-22),
        ("a + b", 0.0, -0.0),
        ("a + b", torch.inf, torch.nan),
        ("a / b", 1.0, 1 + 2**-21),
        ("a / b", 0.0, -0.0),
        ("tl.exp(a)", 0.0, 1e-30),
    ],
)
def test_a_slight_difference_is_reported(source, right, wrong):
    every = (check for group in CHECKS.values() for check in group)
    check = next(c for c in every if (c.source, c.dtype) == (source, "float32"))
    out, _ = kernels.launch(check, "cpu")
    out.view(-1)[((out == right) & ~out.signbit()).flatten().nonzero()[0]] = wrong
    assert f"{check}: 1 of" in kernels.difference(check, out)
