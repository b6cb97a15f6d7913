"""The three metadata paths, as targets."""

from pytest_dsv4.core.targets import target
from pytest_dsv4.reference.metadata import kernels

native = target("metadata", name="reference/native", path="torch, (requests, next_n)")(
    kernels.Native
)
uniform = target("metadata", name="reference/uniform", path="Triton, flattened, uniform")(
    kernels.Uniform
)
varlen = target(
    "metadata",
    name="reference/varlen",
    path="Triton, flattened, query lengths from the device",
    device_query_lengths=True,
    varlen_graphs=True,
)(kernels.Varlen)
