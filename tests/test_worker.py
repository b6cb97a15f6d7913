"""Targets that hang, crash, compile slowly or fail in their glue."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

ON_A_NEGATIVE_LENGTH = """
    @dsv4.target("topk", k=512)
    def faulty(scores, lengths, out):
        if len(lengths) > 1 and lengths.min() < 0:
            {}
        my_library.top_k(scores, lengths, out)
"""


@pytest.mark.parametrize(
    ("fault", "kind", "seen"),
    [
        ("while True: pass", "hang", "no answer within 1.5 s"),
        ("__import__('ctypes').PyDLL(None).sleep(100)", "hang", "no answer"),  # holds the GIL
        ("__import__('ctypes').string_at(8)", "crash", "the worker died of SIGSEGV"),
        ("os._exit(0)", "crash", "the worker exited with status 0"),
        ("sys.exit(0)", "exception", "SystemExit: 0"),
    ],
)
def test_a_hang_or_crash_is_shrunk_and_later_clauses_still_pass(repo, fault, kind, seen):
    repo.targets(ON_A_NEGATIVE_LENGTH.format(fault))
    options = ("--dsv4-timeout=1.5", "--dsv4-profile=ci")
    repo.check("negative-length or reused-buffers", *options).assert_outcomes(failed=1, passed=1)

    first, second = repo.report()["results"]
    assert (first["kind"], first["case_origin"], second["outcome"]) == (kind, "shrunk", "pass")
    assert seen in first["detail"]
    assert [row["length"] for row in first["case"]["steps"][0]] == [-1, -1]
    assert "targets.py" in first["output"] + first["detail"] or "_exit" in fault
    assert "pytest_dsv4" not in first["output"]


def test_many_calls_that_each_return_in_time_are_no_hang(repo):
    """As a thousand replays are, on a GPU that others use too."""
    repo.targets(
        """
        from pytest_dsv4.strategies import like

        @dsv4.target("topk")
        def steady(scores, lengths, out):
            time.sleep(0.2)
            my_library.top_k(scores, lengths, out)

        @dsv4.clause("topk.often", "required", cases=like("topk.zero-length"), weight=0.1)
        def often(topk):
            '''Every call is right.'''
            for _ in range(12):
                for selection in topk.eager():
                    selection.expect_exact()
        """
    )
    repo.check("often", "--dsv4-timeout=1.5").assert_outcomes(passed=1)


SLOW_START = """
    import functools, subprocess

    @functools.cache
    def build():
        {}

    @dsv4.target("topk")
    def slow(scores, lengths, out):
        build()
        my_library.top_k(scores, lengths, out)
"""


@pytest.mark.parametrize(
    ("wait", "word"),
    [
        ("subprocess.run(['sleep', '5'])", "compiling"),
        (
            "__import__('ctypes').PyDLL(None).system(b'sleep 7')",
            "compiling",
        ),  # native, with the GIL
        ("import heavy", "loading"),
    ],
)
def test_a_compile_or_an_import_is_announced_and_is_no_hang(repo, wait, word):
    repo.write("heavy.py", "import time; time.sleep(5)")
    repo.targets(SLOW_START.format(wait))
    result = repo.check("zero-length", "--dsv4-timeout=1")
    result.stdout.fnmatch_lines([f"dsv4: topk.zero-length[[]slow[]]: {word}, * s"])
    assert result.ret == 0


def test_a_busy_helper_or_a_long_tuning_is_no_hang_and_a_hang_beside_either_is_one(repo):
    repo.targets(
        """
        import functools, subprocess, triton

        def tune(*seconds):
            kernel = triton.autotune([], key=[])(triton.jit(tune))
            kernel.nargs = {}
            for wait in seconds:
                kernel.do_bench = lambda *args, **kwargs: time.sleep(wait)
                kernel._bench(config=triton.Config({}))

        def poll_a_compiler():
            spin = "import time\\nend = time.time() + 3\\nwhile time.time() < end: pass"
            compiler = subprocess.Popen([sys.executable, "-c", spin])
            while compiler.poll() is None:
                time.sleep(0.05)

        def declare(name, first):
            first = functools.cache(first)

            def call(scores, lengths, out):
                first()
                my_library.top_k(scores, lengths, out)

            return dsv4.target("topk", name=name)(call)

        TARGETS = [
            declare("polls", poll_a_compiler),
            declare("tunes", lambda: tune(*[0.3] * 10)),
            declare("idle-pool", lambda: (subprocess.Popen(["sleep", "99"]), time.sleep(99))),
            declare("hangs-while-tuning", lambda: tune(0.3, 99)),
        ]
        """
    )
    repo.check("zero-length", "--dsv4-timeout=1", "--dsv4-load-timeout=30", "--dsv4-shrink-time=0")
    assert {r["target"]: r["kind"] or r["outcome"] for r in repo.report()["results"]} == {
        **dict.fromkeys(("polls", "tunes"), "pass"),
        **dict.fromkeys(("idle-pool", "hangs-while-tuning"), "hang"),
    }


def test_a_compile_that_never_ends_is_an_error(repo):
    repo.targets(SLOW_START.format("subprocess.run(['sleep', '100'])"))
    repo.check("zero-length", "--dsv4-load-timeout=5")
    (result,) = repo.report()["results"]
    assert result["outcome"] == "error"
    assert "still compiling after 5 s" in result["detail"]


def test_broken_glue_is_an_error_and_a_raising_library_is_a_violation(repo):
    repo.targets(
        r"""
        @dsv4.target("topk")
        def misspelt(out):
            my_library.topk(out)

        @dsv4.target("topk")
        def gives_up(out):
            raise dsv4.AdapterError("no kernel here")

        @dsv4.target("topk")
        def raises(scores, lengths, out):
            print("\x1b[2Jnoise")
            my_library.top_k(scores, None, out)

        @dsv4.target("topk")
        def wants_a_gpu(out):
            out.cuda()
        """
    )
    result = repo.check("zero-length")
    outcomes = {r["target"]: (r["outcome"], r["kind"]) for r in repo.report()["results"]}
    assert outcomes == {
        "misspelt": ("error", None),
        "gives_up": ("error", None),
        "raises": ("violation", "exception"),
        "wants_a_gpu": ("not-run", None),
    }
    assert r"\x1b[2Jnoise" in result.stdout.str()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_pytest(repo, death, device):
    repo.targets(
        """
        import ctypes, signal, subprocess

        @dsv4.target("topk")
        def stuck(out):
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGIO):
                signal.signal(number, signal.SIG_IGN)
            compiler = subprocess.Popen(["sleep", "100"])
            if out.is_cuda:
                torch.cuda._sleep(20 * 10**9)  # about ten seconds
            with open("pids.part", "w") as pids:
                print(os.getpid(), os.getppid(), compiler.pid, file=pids)
            os.rename("pids.part", "pids")
            if out.is_cuda:
                torch.cuda.synchronize()
            ctypes.PyDLL(None).sleep(100)
        """
    )
    arguments = ["-p", "pytest_dsv4", "--dsv4-target=targets.py", f"--dsv4-device={device}"]
    command = [*repo.pytester._getpytestargs(), *arguments]
    with repo.pytester.popen(command, stdin=subprocess.DEVNULL) as process:
        assert wait_until((repo.path / "pids").exists, 120)
        pids = (repo.path / "pids").read_text().split()
        assert all(map(is_running, pids))
        os.kill(process.pid, death)
        process.communicate(timeout=60)
    assert wait_until(lambda: not any(map(is_running, pids)), 8)


def test_an_interpreted_kernel_whose_programs_keep_ending_is_no_hang(repo):
    repo.targets(
        """
        import triton, triton.language as tl

        @triton.jit
        def dawdle():
            time.sleep(0.25)

        @dsv4.target("topk")
        def slow(scores, lengths, out):
            dawdle[(8,)]()
            my_library.top_k(scores, lengths, out)
        """
    )
    repo.check("zero-length", "--dsv4-timeout=1", "--dsv4-no-pinned").assert_outcomes(passed=1)


def test_sampling_a_stack_while_garbage_is_due_never_crashes_the_worker(repo):
    script = repo.write(
        "sampling.py",
        """
        import gc, threading
        from pytest_dsv4.harness.run import activity

        def descend(depth):
            return descend(depth - 1) if depth else (deep.set(), leave.wait())

        class Garbage:
            def __init__(self):
                self.itself = self

            def __del__(self):  # lets the other thread run, as freeing a tensor does
                leave.set()
                thread.join()

        deep, leave = threading.Event(), threading.Event()
        thread = threading.Thread(target=descend, args=(900,))
        thread.start()
        deep.wait()
        gc.collect()
        gc.set_threshold(50)
        Garbage()
        print(len(activity._stack_of(thread.ident)) > 900, gc.get_threshold()[0])
        leave.set()
        """,
    )
    result = repo.pytester.runpython(script)
    assert (result.ret, result.outlines) == (0, ["True 50"])


def test_a_later_worker_finds_a_large_library_imported_but_not_the_targets_own_module(repo):
    repo.write("engine.py", "import networkx")
    repo.targets(
        """
        def noting(name):
            @dsv4.target("topk", name=name)
            def select(scores, lengths, out):
                with open("seen", "a") as seen:
                    print(name, "networkx" in sys.modules, "engine" in sys.modules, file=seen)
                import engine
                my_library.top_k(scores, lengths, out)

            return select

        TARGETS = [noting("first"), noting("second")]
        """
    )
    assert repo.check("zero-length").ret == 0
    seen = (repo.path / "seen").read_text().splitlines()
    assert seen[0] == "first False False"
    assert next(line for line in seen if line.startswith("second")) == "second True False"


def test_the_adapters_share_one_import_of_an_engine_and_a_users_file_gets_its_own(repo):
    repo.write(
        "sglang/__init__.py", "import os\nprint(os.getenv('OWN'), file=open('imports', 'a'))"
    )
    repo.targets(
        """
        os.environ["OWN"] = "yes"

        @dsv4.target("topk")
        def mine(scores, lengths, out):
            import sglang
            my_library.top_k(scores, lengths, out)
        """
    )
    adapters = ("torch-ragged", "torch-paged", "among-blocks", "candidates")
    targets = [*(f"--dsv4-target=sglang/{name}" for name in adapters), "--dsv4-target=targets.py"]
    repo.run(*targets, "-k", "zero-length").assert_outcomes(failed=4, passed=1)
    # By the first worker that needed it, and by the fork server.
    assert (repo.path / "imports").read_text().split() == ["None", "None", "yes"]
