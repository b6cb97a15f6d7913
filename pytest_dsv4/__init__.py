"""A conformance suite for the kernels and host logic that serve DeepSeek-V4.

Load it with `pytest -p pytest_dsv4`, and declare your own code with `target`.
"""

from pytest_dsv4.core.clauses import Scope, clause
from pytest_dsv4.core.declaring import control, target
from pytest_dsv4.core.errors import AdapterError, Violation
from pytest_dsv4.core.pipelines import pipeline
from pytest_dsv4.core.records import Backend, DecodeMetadata, Launch

__all__ = [
    "AdapterError",
    "Backend",
    "DecodeMetadata",
    "Launch",
    "Scope",
    "Violation",
    "clause",
    "control",
    "pipeline",
    "target",
]

pytest_plugins = ["pytest_dsv4.plugin.hooks", "pytest_dsv4.plugin.fixtures"]
