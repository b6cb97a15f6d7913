"""Set-up for this repository's own tests. All that users need is in the plugin."""

import os
import signal

import pytest

pytest_plugins = ["pytester"]

# For the kernels that tests run in this very process. Workers set their own device.
os.environ["TRITON_INTERPRET"] = "1"
# A shell starts its background jobs with SIGINT ignored, and tests interrupt their children.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def interpreter():
    from pytest_dsv4.harness.cpu import interpreter

    interpreter.repair()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


def has_gpu():
    import torch

    return torch.cuda.is_available()
