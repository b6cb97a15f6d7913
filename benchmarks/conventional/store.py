"""A cache writer's test as they are usually written: normal values, a round trip, a tolerance."""

from __future__ import annotations

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import call
from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.store.limits import formats_of
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    features = subject.target.features
    for name, tokens in ((name, n) for name in formats_of(subject.target) for n in (1, 17)):
        format, slots = FORMATS[name], torch.randperm(256)[:tokens]
        values, weight = torch.randn(tokens, format.width), torch.rand(format.width) + 0.5
        values, weight, angles = values.bfloat16(), weight.bfloat16(), torch.rand(64, 32) * 6
        positions, due = torch.randint(64, (tokens,)), values.float()
        cache = torch.zeros(4, 64, format.record_bytes, dtype=torch.uint8)
        given: dict[str, object] = {"format": name, "epsilon": 1e-6, "ratio": 1, "hadamard": False}
        if "norm_weight" in features:
            given["norm_weight"] = weight
            due = torch.rms_norm(due, [format.width], weight.float(), 1e-6)
        if "cos_sin" in features:
            given.update(cos_sin=torch.cat((angles.cos(), angles.sin()), 1), positions=positions)
            pairs = torch.complex(due[:, -64::2], due[:, -63::2]) * (1j * angles[positions]).exp()
            due[:, -64:] = torch.view_as_real(pairs).flatten(1)
        call(subject, values=values, slots=slots, cache=cache, **given)
        stored = records.decode(records.records_in(cache, format)[slots], format).float()
        tolerance = 0.35 if format.is_fp4 else 0.07
        assert_close(stored, due, rtol=tolerance, atol=tolerance)
