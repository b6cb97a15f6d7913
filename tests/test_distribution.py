"""Many workers, other machines, and runs that are cut short."""

import shutil
import socket
import subprocess
import sys
import time

import pytest

from pytest_dsv4.harness.process.worker import Worker

ROUNDED = """
    @dsv4.target("topk", k=512)
    def rounded(scores, lengths, out):
        my_library.top_k(scores.bfloat16(), lengths, out)
"""
# The worker's parent is the fork server, and that one's is the pytest process.
SIGNALS_PYTEST = """
    @dsv4.target("topk", k=512)
    def mine(scores, lengths, out):
        if lengths.min() < 0:
            os.kill(int(open(f"/proc/{{os.getppid()}}/stat").read().split()[3]), {})
            time.sleep(5)
        my_library.top_k(scores, lengths, out)
"""
IN_ORDER = "zero-length or negative-length or reused-buffers"


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ["0", "1", "2", "0"]), ("5, GPU-ab,2", ["5", "GPU-ab", "2", "5"])],
)
def test_each_xdist_worker_takes_one_of_the_visible_gpus(monkeypatch, visible, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    workers = [Worker("cuda", 1) for _ in expected]
    for number, worker in enumerate(workers):
        worker.take_gpu(number, 3)
    assert [worker._environment["CUDA_VISIBLE_DEVICES"] for worker in workers] == expected


def test_targets_see_only_their_workers_gpu(repo, monkeypatch):
    """The two GPUs are simulated, by a torch that says it has them."""
    repo.write(
        "site/sitecustomize.py",
        """
        import os, sys
        if "-u" in sys.orig_argv and "harness.process.server" in " ".join(sys.orig_argv):
            import torch
            visible = lambda: os.environ["CUDA_VISIBLE_DEVICES"]
            torch.accelerator.is_available = lambda: True
            torch.accelerator.current_accelerator = lambda: torch.device("cuda")
            torch.accelerator.device_count = lambda: len(visible().split(","))
            torch.cuda.get_device_name = lambda: f"GPU {visible()}"
            torch.cuda.get_device_capability = lambda device: (9, 0)
        """,
    )
    repo.targets('@dsv4.target("gate", unavailable="not the point")\ndef gate(enabled): ...')
    monkeypatch.setenv("PYTHONPATH", str(repo.path / "site"), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,6")
    repo.run("--dsv4-target=targets.py", "--dsv4-device=cuda", "-n2")
    assert {result["hardware"] for result in repo.report()["results"]} == {"GPU 3", "GPU 6"}


@pytest.fixture
def other_machine(repo, tmp_path_factory):
    """An execnet server on loopback, in a folder that holds the only copy of the targets."""
    repo.targets(ROUNDED)
    folder = tmp_path_factory.mktemp("remote")
    for name in ("targets.py", "my_library.py"):
        shutil.move(repo.path / name, folder)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", address]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        while "Entering Accept loop" not in server.stdout.readline():
            assert server.poll() is None
            time.sleep(0.05)
        yield ("-d", f"--tx=socket={address}//chdir={folder}"), folder
        server.kill()


def test_a_remote_worker_needs_no_shared_disk(repo, other_machine):
    remote, folder = other_machine
    result = repo.check("close-scores or page-table", *remote)

    result.assert_outcomes(failed=1, skipped=1)
    found = repo.results()["topk.close-scores", "rounded"]
    assert found["again"].endswith(" --dsv4-target=targets.py")
    assert (repo.path / found["case_file"]).is_file()
    assert (repo.path / found["script_file"]).is_file()
    assert not (folder / "report").exists()


def test_a_remote_worker_says_why_it_has_no_targets(repo, other_machine):
    result = repo.run("--dsv4-target=absent.py", *other_machine[0])
    result.stdout.fnmatch_lines(["dsv4: the target file *absent.py does not exist"])
    assert result.ret != 0


@pytest.mark.parametrize(
    ("signal", "arguments", "outcomes", "why"),
    [
        (2, (), ["pass", "not-run", "not-run"], "the run was interrupted, and 2 of 3"),
        (15, (), ["pass", "not-run", "not-run"], "the run was interrupted, and 2 of 3"),
        (9, (), ["pass", "not-run", "not-run"], "the run was killed, or is still going"),
        (9, ("-n1",), ["pass", "error", "pass"], "a pytest worker was lost, and 1 of 3"),
    ],
)
def test_a_run_that_is_cut_short_keeps_its_verdicts(repo, signal, arguments, outcomes, why):
    repo.targets(SIGNALS_PYTEST.format(signal))
    assert repo.check(IN_ORDER, *arguments).ret != 0

    assert [result["outcome"] for result in repo.report()["results"]] == outcomes
    assert repo.report()["environment"]["partial"].startswith(why)
    for name in ("report.md", "report.html"):
        assert f"This report is partial: {why}" in (repo.path / "report" / name).read_text()
