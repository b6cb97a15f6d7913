"""Emulated graphs against real ones: each pattern gets the verdict that a GPU gives it."""

import contextlib
import ctypes
import gc
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.harness.run import graphs


class Subject:
    """The part of a subject that capture uses."""

    blind_spot = None

    def __init__(self, device):
        self.device, self.simulated = torch.device(device), set()

    def running(self):
        return contextlib.nullcontext()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, interpreter):
    return request.param


def replayed(work, device):
    """`work` captured on [1, 2, 0], and replayed on [3, 0, 2]."""
    x, results = torch.tensor([1, 2, 0], device=device), []
    work(x)
    replay = graphs.capture(Subject(device), lambda: results.append(work(x).clone()), [x])
    x.copy_(torch.tensor([3, 0, 2]))
    replay()
    return results[0].tolist()


def changed_in_place(x):
    y = torch.zeros_like(x)
    y[1:] += x[:2]
    return y.unsqueeze_(0).mul_(2)


CAPTURABLE = {
    "arithmetic": lambda x: (x * 2 + torch.arange(3, device=x.device)).cumsum(0),
    "in place, through views": changed_in_place,
    "several results": lambda x: x.sort().indices,
    "out=": lambda x: torch.add(x, 1, out=torch.empty_like(x)),
    "gather": lambda x: x[x.clamp(max=2)],
    "masked fill": lambda x: x.masked_fill(x == 0, 7),
    "sized repeat": lambda x: x.repeat_interleave(x * 0 + 2, output_size=6),
    "one hot": lambda x: torch.nn.functional.one_hot(x, 4),
    "host values": lambda x: x + int(torch.arange(4).sum()),
}
READS_THE_DEVICE = {
    "item": lambda x: x + x.max().item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "slice bound": lambda x: x[: x[0]],
    "tolist": lambda x: x + x.tolist()[0],
    "cpu": lambda x: x.cpu(),
    "boolean index": lambda x: x[x > 0],
    "nonzero": lambda x: (x + 0).nonzero(),
    "unsized repeat": lambda x: x.repeat_interleave(x),
    "through a buffer": lambda x: x + int(torch.zeros_like(x).copy_(x)[0]),
}


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_replay_reads_the_new_values(name, device):
    work = CAPTURABLE[name]
    assert replayed(work, device) == work(torch.tensor([3, 0, 2])).tolist()


@pytest.mark.parametrize("name", READS_THE_DEVICE)
def test_reading_the_device_during_capture_is_refused(name, device):
    with pytest.raises(RuntimeError, match=r"(?i)captur"):
        replayed(READS_THE_DEVICE[name], device)


def run_statement(source, device):
    """`x` after a replay of it, and after an eager run."""
    x, y = torch.rand(2, 4, 4, generator=torch.Generator().manual_seed(0)).to(device)
    tensors = {"x": x, "y": y, "m": y > 0.5, "s": y[0, 0].clone(), "i": torch.arange(4).to(device)}
    names = {"torch": torch, "elsewhere": torch.ones((), device=device), **tensors}
    before = x.clone()
    exec(source, names)
    eager = x.clone()
    x.copy_(before)
    graphs.capture(Subject(device), lambda: exec(source, names), tensors.values())()
    return x, eager


@pytest.mark.parametrize(
    "source",
    [
        *("x[m] = 1.0", "x[m] = torch.tensor(1.0)", "x[:, m[0]] = 1.0", "x[m[:, 0], 0] = 1.0"),
        *("x[i] = s", "x[0] = 1.0", "x.index_put_((i,), s, accumulate=True)", "x.fill_(s)"),
        *("x.masked_scatter_(m, y)", "x.index_fill_(0, i, 1.0)", "torch.where(m, x, 1.0)"),
        *("torch.histc(x, 4, 0, 1)", "torch.isin(i, i)", "torch.nonzero_static(m, size=4)"),
        *("x.median()", "x.kthvalue(2)", "torch.quantile(x, 0.5)", "x.repeat_interleave(2, 0)"),
    ],
)
def test_a_write_that_needs_no_host_is_captured(source, device):
    assert torch.equal(*run_statement(source, device))


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize(
    "source",
    [
        *("x[m] = s", "x[m] = y[:1, 0]", "x[m[:, 0]] = y[0]", "x[m] += 1", "x[m.to(torch.uint8)]"),
        *("x.index_put((m,), s)", "x.index_put_((m,), s, accumulate=True)", "torch.histc(x, 4)"),
        *("x.masked_fill_(m, s)", "x.index_fill_(0, i, s)", "x[m[:, 0], i[:1]] = 1.0"),
        *("x[i] = 1.0", "x[0, 0] = 1.0", "x[[0, 1]]", "torch.where(m, x, torch.tensor(1.0))"),
    ],
)
def test_one_that_counts_a_mask_or_copies_from_the_host_is_refused(source, device):
    with pytest.raises(RuntimeError, match=r"(?i)captur"):
        run_statement(source, device)


def test_a_value_that_may_be_on_either_side_is_neither_passed_nor_blamed(interpreter):
    with pytest.raises(NotRun, match="cannot tell where"):
        run_statement("x[m] = elsewhere", "cpu")


def test_python_values_are_frozen_and_capture_itself_runs_nothing(device):
    counter, step = torch.zeros(1, device=device), [1]
    replay = graphs.capture(Subject(device), lambda: counter.add_(step[0]), [counter])
    assert counter.item() == 0
    step[0] = 10
    replay()
    replay()
    assert counter.item() == 2


def test_random_operators_are_not_taken_for_native_code(interpreter):
    x = torch.zeros(3)
    graphs.capture(Subject("cpu"), lambda: x.copy_(torch.rand(3)), [x])()
    assert x.all()


def test_native_code_is_not_blamed_for_what_was_not_recorded(interpreter):
    x, out = torch.ones(3), torch.zeros(3)
    source, destination = x.data_ptr(), out.data_ptr()

    def hidden():
        out.fill_(-1)
        ctypes.memmove(destination, source, 12)

    with pytest.raises(NotRun, match="native code"):
        graphs.capture(Subject("cpu"), hidden, [x, out])

    subject = Subject("cpu")
    graphs.capture(subject, lambda: ctypes.memmove(out.data_ptr(), source, 12), [x, out])
    assert "native code" in subject.blind_spot


@pytest.mark.gpu
def test_an_earlier_graph_is_not_collected_during_a_capture():
    x = torch.zeros(1, device="cuda").add_(1)
    earlier = [graphs.capture(Subject("cuda"), lambda: x.add_(1), [x])]

    def work():
        cycle = [earlier.pop()]
        cycle.append(cycle)
        del cycle
        enough_to_collect = [[] for _ in range(100_000)]
        x.add_(len(enough_to_collect))

    graphs.capture(Subject("cuda"), work, [x])()
    assert (x.item(), gc.isenabled()) == (100_001, True)


@pytest.mark.gpu
def test_later_work_waits_for_the_side_stream():
    """Otherwise memory that it has yet to write is handed out again, as to a guard's mask."""
    program = """
        import torch
        from pytest_dsv4.harness.run import graphs
        from pytest_dsv4.harness.run import producers

        for _ in range(3):  # the first turn loads the kernels, which waits for the device
            flag = torch.zeros(1, device="cuda")
            with graphs.on_side_stream(flag.device):
                producers.delay_stream()
                flag.fill_(1)
            assert flag.item() == 1
    """
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=environment, check=True)
