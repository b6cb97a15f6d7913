"""Takes the values that somebody saved, in the forms that people use, as one kernel's inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.kernel import Kernel, Reads, Scratch, Updates, dtype_name, shape_of
from pytest_dsv4.contracts.tensor_files import MAX_BYTES
from pytest_dsv4.core.errors import BadInput, NotRun, unknown
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import require

Number = TypeVar("Number", int, float)

_LARGEST_WHOLE_CACHE = 2**25
_USUAL_FORMATS: dict[int, FormatName] = {584: "v4", 132: "indexer-fp8", 68: "indexer-mxfp4"}


class Recorded:
    """Stands for a case: a recipe that a target's limits can be held to, under the real sizes."""

    def __init__(self, like: Any, **sizes: object) -> None:
        self.like = like
        self.tensors: dict[str, Tensor] = {}
        """They replace what the recipe would stage."""
        self.stages_recipe = False
        """Whether the recipe supplies the other inputs."""
        self.count = 0
        self.by_row: Sequence[str] = ()
        """The tensors that divide evenly among the `count` rows of the batch."""
        self.for_capture: Sequence[str] | None = None
        """Those of them whose rows may change places, if not all."""
        vars(self).update(sizes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.like, name)

    def taking(self, rows: Sequence[int], names: Sequence[str]) -> dict[str, Tensor]:
        taken = dict(self.tensors)
        for name in filter(taken.__contains__, names):
            whole = taken[name]
            taken[name] = whole.reshape(self.count, -1)[list(rows)].view(-1, *whole.shape[1:])
        return taken

    def to_capture_on(self) -> dict[str, Tensor]:
        """With each row in its neighbour's place, so that what a graph freezes is wrong later."""
        names = self.by_row if self.for_capture is None else self.for_capture
        return self.taking([*range(1, self.count), 0], names if self.count else ())


class Saved:
    def __init__(self, kernel: Kernel, values: dict[str, Any], target: Target | None) -> None:
        """With no target, the values are only being checked."""
        self.kernel, self.target = kernel, target
        self.values = {kernel.aliases.get(name, name): value for name, value in values.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def tensor(self, name: str) -> Tensor:
        value = self._value(name)
        try:
            tensor = torch.as_tensor(value).detach()
        except (RuntimeError, TypeError, ValueError):
            raise BadInput(f"{name} must be a tensor, got a {type(value).__name__}") from None
        require(tensor.layout == torch.strided and tensor.is_cpu, f"{name} must be dense")
        require(tensor.nbytes <= MAX_BYTES, f"{name} is larger than the limit of {MAX_BYTES} bytes")
        return tensor

    def shape(self, name: str, axes: str) -> tuple[int, ...]:
        """Further leading axes count as part of the first, as in [requests, next_n, width]."""
        got, count = self.tensor(name).shape, len(axes.split())
        if len(got) > count > 1:
            got = torch.Size([n for n in got[:-1] if n != 1] + [got[-1]])
            got = torch.Size([1] * (count - len(got))) + got
        require(len(got) >= count, f"{name} must be [{', '.join(axes.split())}], got {list(got)}")
        first = len(got) - count + 1
        return math.prod(got[:first]), *got[first:]

    def integers(self, name: str, count: int | None = None) -> Tensor:
        """Flat, in int64."""
        tensor = self.tensor(name)
        require(
            not tensor.is_floating_point() or not tensor.numel(),
            f"{name} must be integers, got {tensor.dtype}",
        )
        fits = count in (None, tensor.numel())
        require(fits, f"{name} must have {count} values, got the shape {list(tensor.shape)}")
        return tensor.flatten().long()

    def number(self, name: str, kind: type[Number], default: Number | None = None) -> Number:
        value = self._value(name) if name in self or default is None else default
        value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        what = "a whole number" if kind is int else "a number"
        require(isinstance(value, int | kind), f"{name} must be {what}, got {value!r:.80}")
        return kind(value)

    def pool(self, name: str, key: str = "format") -> pools.Pool:
        """Of a cache [pages, page_size, record_bytes]. Its pages are dense."""
        cache = self.tensor(name)
        cache = cache[:, :, 0] if cache.dim() == 4 and cache.shape[2] == 1 else cache
        due = "[pages, page_size, record_bytes] of bytes"
        require(cache.dim() == 3, f"{name} must be {due}, got {list(cache.shape)}")
        require(cache.itemsize == 1, f"{name} must be {due}, got {cache.dtype}")
        self.values[name] = cache.view(torch.uint8)
        format, (_, size, record) = self.format(key, cache.shape[2]), cache.shape
        return pools.Pool(format, size, 1, size * record)

    def format(self, key: str, record_bytes: int) -> FormatName:
        fitting = [name for name, format in FORMATS.items() if format.record_bytes == record_bytes]
        require(fitting, f"no cache format has records of {record_bytes} bytes")
        given = self.values.get(key, _USUAL_FORMATS.get(record_bytes))
        require(given is not None, f"it lacks the key {key!r}: one of {', '.join(fitting)}")
        require(isinstance(given, str) and given in fitting, unknown(key, given, fitting))
        return cast(FormatName, given)

    def with_pages(self, name: str, pool: pools.Pool, pages: Tensor) -> tuple[pools.Pool, Tensor]:
        """A large cache keeps only the named pages. Also returns the number that each now has."""
        cache, stride = self.tensor(name), self.tensor(name).stride(0)
        inside = (pages >= 0) & (pages < len(cache))
        require(inside.all(), f"a page is named that is not among the {len(cache)} of {name}")
        if len(cache) * stride > _LARGEST_WHOLE_CACHE:
            kept, pages = torch.unique(torch.cat((pages.new_zeros(1), pages)), return_inverse=True)
            self.values[name], pages, stride = cache[kept], pages[1:], 0
        pool = replace(pool, pages=len(self.tensor(name)))
        if self.target and isinstance(self.target.keywords, pools.PagedKeywords):
            as_saved = replace(pool, page_stride=max(pool.page_bytes, stride // 4 * 4))
            is_taken = not pools.pool_refusal(as_saved, self.target, [pool.format])
            least = pools.least_stride(pool, self.target)
            pool = as_saved if is_taken else replace(pool, page_stride=least)
        return pool, pages

    def recorded(self, case: Recorded, count: int, *by_row: str) -> Recorded:
        """Gives `case` its tensors, each in the shape and the type that the kernel declares."""
        case.count, case.by_row = count, by_row
        for name, role in self.kernel.given(case).items():
            if not isinstance(role, Reads | Updates) or isinstance(role, Scratch):
                continue
            if name in self:
                dtype = getattr(torch, dtype_name(role, case))
                tensor = _converted(name, self.tensor(name), dtype)
                case.tensors[name] = _reshaped(name, tensor, shape_of(role.axes, case) or (1,))
            elif self.target and name in self.target.inputs and not case.stages_recipe:
                raise NotRun(f"takes {name}, which the file lacks")
        return case

    def need(self, *names: str) -> None:
        for name in names:
            self._value(name)

    def _value(self, name: str) -> Any:
        has = ", ".join(sorted(self.values)[:30])
        require(name in self, f"a {self.kernel.name} call needs the key {name!r}; it has {has}")
        return self.values[name]


def _converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """No value may change. Bytes are taken as they lie."""
    if (
        dtype.itemsize == 1
        and dtype != torch.bool
        and (tensor.itemsize == 1 or dtype == torch.uint8)
    ):
        return tensor.contiguous().view(torch.uint8).view(dtype)
    converted = tensor.to(dtype)
    same = (converted.to(tensor.dtype) == tensor) | (tensor != tensor)
    due = str(dtype).removeprefix("torch.")
    require(same.all(), f"{name} must be {due}, which cannot hold these values of {tensor.dtype}")
    return converted


def _reshaped(name: str, tensor: Tensor, due: tuple[int, ...]) -> Tensor:
    """Axes may be split or joined, as long as none is moved."""

    def edges(shape: Sequence[int]) -> set[int]:
        return {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}

    got, wanted = edges(tensor.shape), edges(due)
    fits = tensor.numel() == math.prod(due) and (got <= wanted or wanted <= got)
    require(fits, f"{name} must have the shape {list(due)}, got {list(tensor.shape)}")
    return tensor.reshape(due)
