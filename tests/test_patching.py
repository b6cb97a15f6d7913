"""A Triton that the repairs were not written for is refused, and left as it was."""

import pkgutil
import re

import pytest
import triton

from pytest_dsv4.harness.cpu import interpreter
from pytest_dsv4.harness.cpu.errors import CannotRepair

pytestmark = pytest.mark.usefixtures("interpreter")

NAMES = [(path, name) for path, patches in interpreter._table().items() for name in patches]
REQUIRED = [(path, name) for path, name in NAMES if not name.endswith("?")]


def assert_refused(named):
    owners = [pkgutil.resolve_name(path) for path, _ in NAMES if not path.startswith(named)]
    before = [dict(vars(owner)) for owner in owners]
    message = f"{re.escape(named)}.*Triton {re.escape(triton.__version__)}"
    with pytest.raises(CannotRepair, match=message):
        interpreter.repair.__wrapped__()
    for owner, attributes in zip(owners, before, strict=True):
        assert all(vars(owner)[name] is value for name, value in attributes.items())


@pytest.mark.parametrize(("path", "name"), REQUIRED)
def test_a_missing_attribute_is_named_before_anything_is_patched(monkeypatch, path, name):
    monkeypatch.delattr(pkgutil.resolve_name(path), name)
    assert_refused(f"{path}.{name}")


@pytest.mark.parametrize("owner", ["InterpreterBuilder", "GridExecutor", "interpreter_builder"])
def test_so_is_a_missing_owner(monkeypatch, owner):
    monkeypatch.delattr(f"triton.runtime.interpreter.{owner}")
    assert_refused(f"triton.runtime.interpreter.{owner}")
