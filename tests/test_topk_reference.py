"""What the clauses cannot show about the reference and its controls on a CPU."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter as triton_interpreter

from pytest_dsv4.contracts.mutants import fresh_copy
from pytest_dsv4.contracts.topk import reference

pytestmark = pytest.mark.usefixtures("interpreter")


class ConcurrentLaunch:
    """Runs each program of a kernel in a thread of its own, so that barriers between them open."""

    def __init__(self, kernel, monkeypatch):
        self.kernel, self.local = kernel, threading.local()
        index = property(lambda builder: self.local.index)
        monkeypatch.setattr(triton_interpreter.InterpreterBuilder, "grid_idx", index, raising=False)

    def __getitem__(self, grid):
        def launch(BLOCK, num_warps, **arguments):
            scope = triton_interpreter._patch_lang(self.kernel.fn)
            triton_interpreter.interpreter_builder.set_grid_dim(*grid, 1, 1)
            values = {k: triton_interpreter._implicit_cvt(v) for k, v in arguments.items()}
            program = self.kernel.rewrite()
            # Now, since Python's parser is not safe in threads.
            for helper in self.kernel.fn.__globals__.values():
                if isinstance(helper, triton_interpreter.InterpretedFunction):
                    helper.rewrite()

            def run(number):
                self.local.index = (number, 0, 0)
                program(**values, BLOCK=1024)

            threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in range(*grid)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(120)
            scope.restore()

        return launch


def test_a_group_of_programs_shares_a_row(monkeypatch):
    steps = {"members_for": lambda *sizes: 3, "resident_programs": lambda device: 3}
    copy = fresh_copy(reference, steps)
    copy.persistent_kernel = ConcurrentLaunch(copy.persistent_kernel, monkeypatch)
    # Few values, so that the ties at rank k lie with all three members.
    scores = torch.randint(-20, 20, (4, 4000), generator=torch.Generator().manual_seed(0)) / 7
    lengths = torch.tensor([4000, 5, 3001, 513], dtype=torch.int32)
    out = torch.full((4, 512), -7, dtype=torch.int32)

    copy.Persistent(scores.device)(scores, lengths, out, 4000)

    for row, length in enumerate(lengths.tolist()):
        best = scores[row, :length].argsort(descending=True, stable=True)[:512].sort().values
        assert out[row].tolist() == best.tolist() + [-1] * (512 - len(best))


def test_the_kernels_neither_allocate_nor_read_the_device(monkeypatch):
    scores, lengths = torch.zeros(2, 600), torch.tensor([600, 1], dtype=torch.int32)
    out = torch.empty(2, 512, dtype=torch.int32)
    persistent, operators = reference.Persistent(scores.device), []
    monkeypatch.setattr(triton_interpreter.InterpretedFunction, "run", lambda *args, **kwargs: None)

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    with Record():
        reference.select_per_row(scores, lengths, out, 600)
        persistent(scores, lengths, out, 600)
    assert set(operators) - {"slice", "alias"} == {"zero_"}
