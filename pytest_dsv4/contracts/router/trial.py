"""What a router clause's body receives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.limits import limits_of
from pytest_dsv4.contracts.router.oracle import Routing
from pytest_dsv4.contracts.router.tensors import Buffers
from pytest_dsv4.contracts.trial import SteppedTrial
from pytest_dsv4.core.errors import AdapterError, Violation
from pytest_dsv4.harness.run.bits import mix
from pytest_dsv4.harness.run.subject import Subject

_REPEATS = 32


class RouterTrial(SteppedTrial[Routing]):
    """The logits are written inside a graph, and so is the bias if the target claims that."""

    def __init__(self, case: RouterCase, subject: Subject) -> None:
        self.case = case
        self.keywords = limits_of(subject.target)
        self.buffers = buffers = Buffers(case, subject.device)
        produced = [buffers.logits, *filter(None, [buffers.packed])]
        planned = list(filter(None, [buffers.live_rows]))
        (produced if self.keywords.produced_bias else planned).append(buffers.bias)
        super().__init__(subject, len(case.steps), buffers.inputs(), produced, planned)

    def with_pdl(self, on: bool) -> RouterTrial:
        """For the calls from now on, if the target takes `pdl`."""
        self._inputs["pdl"] = on if "pdl" in self._subject.target.features else None
        return self

    def behind_an_early_release(self, bias_too: bool = False) -> Iterator[Routing]:
        late = (self.buffers.logits, self.buffers.bias)
        return self.with_pdl(True).replayed(late[: 1 + bias_too])

    def expect_rows_independent(self) -> None:
        """Every other row keeps its logits, and the rest take those of the second step."""
        staged, kept = self.buffers.logits.staged, slice(self.case.seed % 2, None, 2)
        self._stage(1)
        changed = staged.clone()
        self._stage(0)
        changed[kept] = staged[kept]
        batches = (staged.clone(), changed)

        def route(which: int) -> Routing:
            staged.copy_(batches[which])
            routing = self.again()
            routing.expect_right()
            return routing

        first = (route(0), route(1))
        try:
            first[1].expect_same_bits(first[0], "beside other rows", kept)
        except Violation as difference:
            # A target that claims nothing may differ from call to call, for no row's sake.
            for which in (mix(repeat) % 2 for repeat in range(_REPEATS)):
                try:
                    route(which).expect_same_bits(first[which], "", kept)
                except Violation as again:
                    if again.kind == "unstable":
                        return
                    raise
            raise Violation("wrong", str(difference)) from None

    def _stage(self, step: int) -> None:
        self.buffers.stage(step)

    def _consume(self, returned: object) -> Sequence[torch.Tensor]:
        packed = [self.buffers.packed.tensor.clone()] if self.buffers.packed else []
        return [*self._take(*self._as_pair(returned)), *packed]

    def _as_pair(self, returned: object) -> tuple[torch.Tensor, torch.Tensor]:
        pair = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
        tensors = [part for part in pair if isinstance(part, torch.Tensor)]
        if len(pair) != 2 or [tensor.is_floating_point() for tensor in tensors] != [True, False]:
            got = ", ".join(str(getattr(part, "dtype", type(part).__name__)) for part in pair)
            raise AdapterError(
                f"a router returns (weights, ids), floats then integers; this one returned ({got})"
            )
        if any(tensor.device.type != self.buffers.device.type for tensor in tensors):
            raise AdapterError("the result is not on the device of the inputs")
        return tensors[0], tensors[1]

    def _judged(self, step: int, outputs: Sequence[torch.Tensor], when: str) -> Routing:
        case, live = self.case, self.case.steps[step].live
        return Routing(
            logits=self.buffers.logits.staged,
            bias=self.buffers.bias.staged,
            top_k=case.top_k,
            scale=case.scale,
            live=case.rows if live is None else live,
            weights=outputs[0],
            ids=outputs[1],
            packed=outputs[2] if case.packed else None,
            when=when,
        )
