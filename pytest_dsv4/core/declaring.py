"""The `target` and `control` decorators."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

from pytest_dsv4.core.contracts import Contract, find_contract
from pytest_dsv4.core.errors import BadInput, Kind, unknown
from pytest_dsv4.core.targets import Fault, Target
from pytest_dsv4.core.validation import build, require

C = TypeVar("C", bound=Callable[..., Any])
T = TypeVar("T")

_ATTRIBUTE = "_dsv4_target"


def target(contract: str, /, **keywords: object) -> Callable[[C], C]:
    """Declare a function or a class as an implementation of `contract`.

    It takes its inputs by name. The keywords are its limits and its claims, all optional.
    The function or class is returned as it was.
    """
    return declare(contract, keywords)


def control(clause: str, /, kind: Kind = "wrong", **keywords: object) -> Callable[[C], C]:
    """Declare a faulty target, as a negative control that `clause` must catch with this `kind`."""
    require(isinstance(clause, str), 'a control names a clause, as in @dsv4.control("topk.mine")')
    if kind not in get_args(Kind):
        raise BadInput(f"control for {clause}: {unknown('kind', kind, get_args(Kind))}")
    return declare(clause.partition(".")[0], keywords, Fault(clause, (kind,)))


def declare(
    contract: str, keywords: dict[str, object], fault: Fault | None = None
) -> Callable[[C], C]:
    if callable(contract):
        raise BadInput('`target` takes a contract first, as in @dsv4.target("topk")')

    def decorate(code: C) -> C:
        label = getattr(code, "__name__", type(code).__name__)
        try:
            described = _describe(code, label, find_contract(contract), keywords)
        except BadInput as problem:
            raise BadInput(f"target {label}: {problem}") from None
        return attach(code, dataclasses.replace(described, fault=fault))

    return decorate


def attach(code: T, described: Target) -> T:
    setattr(code, _ATTRIBUTE, described)
    return code


def declaration(code: object) -> Target | None:
    """The target that `code` was declared as. A subclass does not inherit it."""
    try:
        found = vars(code).get(_ATTRIBUTE)
    except TypeError:
        return None
    return found if isinstance(found, Target) else None


def declared(code: object) -> Target:
    if found := declaration(code):
        return found
    raise BadInput(f'{code!r} is not a target; mark it with @dsv4.target("topk"), or the like')


def named_inputs(
    function: Callable[..., Any], valid: Sequence[str], later: Sequence[str], bound: bool
) -> list[str]:
    """The inputs that `function` asks for. `bound` skips `self`.

    A parameter with a default may be older than the `later` inputs, and so mean something else.
    """
    names, first = [], [name for name in valid if name not in later]
    for parameter in list(inspect.signature(function).parameters.values())[bound:]:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise BadInput(
                f"inputs are passed by name, so {name!r} cannot be variadic or positional-only; "
                f"valid: {', '.join(valid)}"
            )
        if name in first or (name in valid and _is_unset(parameter)):
            names.append(name)
        # `row_start=None` would quietly turn clauses off; `block=128` is the author's own.
        elif parameter.default is parameter.empty or difflib.get_close_matches(name, first, 1, 0.8):
            raise BadInput(unknown("input", name, valid))
    return names


def _is_unset(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or parameter.default is parameter.empty


def inputs_by_method(code: Callable[..., Any], contract: Contract) -> dict[str, list[str]]:
    def spelt(inputs: Sequence[str]) -> list[str]:
        return [*inputs, *(alias for alias, name in contract.aliases.items() if name in inputs)]

    later = (*contract.later, *contract.aliases)
    if not inspect.isclass(code):
        return {"__call__": named_inputs(code, spelt(contract.inputs), later, bound=False)}
    named = {}
    for method in ("__init__", "plan", "__call__"):
        if any(method in vars(base) for base in code.__mro__[:-1]):
            valid = contract.fixed_inputs if method == "__init__" else contract.inputs
            try:
                bound = inspect.isfunction(inspect.getattr_static(code, method))
                named[method] = named_inputs(getattr(code, method), spelt(valid), later, bound)
            except BadInput as problem:
                raise BadInput(f"{method}: {problem}") from None
    if "__call__" not in named:
        raise BadInput("a class target needs a __call__ method")
    return named


def _describe(
    code: Callable[..., Any], label: str, contract: Contract, given: dict[str, object]
) -> Target:
    if inspect.iscoroutinefunction(code) or inspect.isgeneratorfunction(code):
        raise BadInput("a target must be a plain function or a class")
    require(contract.inputs, f"a {contract.name} is declared with dsv4.pipeline, from its stages")
    keywords = build(contract.keywords, given, "keyword")
    methods = inputs_by_method(code, contract)
    parameters = {name for names in methods.values() for name in names}
    inputs = frozenset(contract.aliases.get(name, name) for name in parameters)
    for feature in (*(keywords.features or ()), *keywords.requires):
        if feature not in contract.features:
            raise BadInput(unknown("feature", feature, contract.features))
        if feature not in inputs:
            raise BadInput(f"it declares the feature {feature!r} but does not take that input")
    features = inputs & set(contract.features) if keywords.features is None else keywords.features
    return Target(
        name=keywords.name or label,
        contract=contract.name,
        inputs=inputs,
        features=frozenset((*features, *keywords.requires)),
        keywords=keywords,
        code=f"{getattr(code, '__module__', '')}.{getattr(code, '__qualname__', label)}",
        methods=tuple((method, tuple(names)) for method, names in methods.items()),
        stated=frozenset(given),
        aliases=tuple(pair for pair in contract.aliases.items() if pair[0] in parameters),
    )
