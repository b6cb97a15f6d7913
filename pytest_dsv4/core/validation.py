"""Build frozen dataclasses from loose data, checking every value against its annotation."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from pytest_dsv4.core.errors import BadInput, unknown

T = TypeVar("T")

_NOUNS = {bool: "True or False", int: "a whole number", float: "a number", str: "a string"}
_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def build(cls: type[T], data: object, what: str = "field") -> T:
    """`cls(**data)`, or `BadInput` naming the first `what` that is unknown, missing or wrong."""
    if not isinstance(data, Mapping):
        raise BadInput(f"expected named {what}s, got {reprlib.repr(data)}")
    fields = {field.name: field for field in dataclasses.fields(typing.cast(Any, cls))}
    for name in data:
        if name not in fields:
            raise BadInput(unknown(what, name, sorted(fields)))
    for name, field in fields.items():
        if name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise BadInput(f"{what} {name!r} is missing")
    hints = _hints(cls)
    return cls(**{name: _convert(hints[name], value, name) for name, value in data.items()})


def _convert(hint: Any, value: object, name: str) -> object:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):  # always `X | None`
        return None if value is None else _convert(args[0], value, name)
    if origin is tuple:
        many = isinstance(value, tuple | list | set | frozenset | range)
        items = typing.cast(Any, value) if many else [value]  # `k=512` means `k=(512,)`
        converted = [_convert(args[0], item, name) for item in items]
        unordered = isinstance(value, set | frozenset)
        return tuple(sorted(converted, key=str) if unordered else converted)
    if origin in (list, dict):
        if not isinstance(value, origin):
            raise BadInput(f"{name} must be a {origin.__name__}, got {reprlib.repr(value)}")
        return value if origin is dict else [_convert(args[0], item, name) for item in value]
    if origin is Literal:
        text = str(value).removeprefix("torch.")  # `torch.float32` means "float32"
        if text not in args:
            raise BadInput(unknown(f"value of {name}", text[:80], args))
        return text
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return build(hint, value)
    if hint is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    if type(value) is not hint:
        raise BadInput(f"{name} must be {_NOUNS[hint]}, got {reprlib.repr(value)}")
    return value


def loosen(value: object, defaults: bool = True) -> Any:
    """The reverse of `build`. Without `defaults` it leaves out the fields that hold theirs."""
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {f.name: loosen(v, defaults) for f, v in fields if defaults or v != f.default}
    if isinstance(value, dict):
        return {key: loosen(item, defaults) for key, item in value.items()}
    return [loosen(item, defaults) for item in value] if isinstance(value, tuple | list) else value


def first_breach(breaches: Mapping[str, object]) -> str | None:
    """The wording of a contract's `refusal`, for the first of these that is true."""
    return next((f"does not take {what}" for what, breach in breaches.items() if breach), None)


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadInput(message)


def require_each(what: str, values: tuple[int, ...] | None, least: int, most: int) -> None:
    """None stands for a default, and passes."""
    fit = values is None or (values and all(least <= value <= most for value in values))
    require(fit, f"each {what} must be {least} to {most}")
