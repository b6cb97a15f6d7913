"""A compressor's usual test: normal values, one request, a prefill and then a few decodes."""

from __future__ import annotations

import torch
from torch.testing import assert_close

from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    for ratio in (4, 128):
        columns, length = 1024 if ratio == 4 else 512, 256
        kv, gate = torch.randn(2, length, columns)
        bias, weight, angles = (
            torch.randn(ratio, columns),
            torch.randn(512),
            torch.randn(length, 32),
        )
        fixed: dict[str, object] = {
            **dict.fromkeys(subject.target.inputs),
            **{"ratio": ratio, "width": 512, "epsilon": 1e-6, "next_n": 1, "max_requests": 1},
            "position_bias": bias,
            "norm_weight": weight.bfloat16(),
            "cos_sin": torch.cat((angles.cos(), angles.sin()), 1),
        }
        target, parts = subject.start(fixed), []
        for at in torch.arange(length).tensor_split(list(range(250, length))):
            inputs = fixed | {
                **{"kv": kv[at], "gate": gate[at], "positions": at, "requests": 0 * at.int()},
                "phase": "prefill" if len(at) > 1 else "decode",
                "query_start_loc": torch.tensor([0, len(at)], dtype=torch.int32),
            }
            with subject.running():
                target.plan(inputs)
                parts.append(target(inputs))

        values, scores = kv.view(-1, ratio, columns), gate.view(-1, ratio, columns) + bias
        if ratio == 4:
            values, scores = (
                torch.cat((each.roll(1, 0)[..., :512], each[..., 512:]), 1)
                for each in (values, scores)
            )
            scores[0, :4] = -torch.inf
        due = torch.rms_norm((values * scores.softmax(1)).sum(1), (512,), weight, 1e-6)
        pairs = torch.view_as_complex(due[:, -64:].view(-1, 32, 2))
        pairs *= torch.polar(torch.ones_like(angles), angles)[::ratio]
        assert_close(torch.cat(parts)[ratio - 1 :: ratio].float(), due, rtol=2e-2, atol=2e-2)
