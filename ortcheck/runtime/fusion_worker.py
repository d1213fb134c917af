"""Finds the steps of a transformer optimizer, and counts what each changes. It runs in that tool's own process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
from typing import Any, NamedTuple

_STEP = re.compile(r"fuse_\w+|adjust_reshape_and_expand|clean_graph|(convert|merge)_\w*(conv|transpose)\w*")
_UTILITY_STEPS = ("remove_identity_nodes", "remove_useless_cast_nodes", "remove_useless_reshape_nodes")
_HELPER_OPERATORS = ("Cast", "Constant", "ReduceSum", "Squeeze", "Unsqueeze")  # a fusion may add some on the side


class _Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def steps_by_type(table: dict[str, Any]) -> dict[str, list[str]]:
    """`table` is the optimizer's own, in which each model type's entry starts with its class."""
    with contextlib.suppress(ImportError):
        importlib.import_module("shape_infer_helper")  # once here, and not in every trial
        _warm_up_sympy()
    return {model_type: list(_owners(entry[0])) for model_type, entry in table.items()}


def _warm_up_sympy() -> None:
    """Its first comparison of symbols imports much and fills caches. Shape inference makes one for each Slice."""
    sympy = importlib.import_module("sympy")
    length = sympy.Symbol("length", integer=True, nonnegative=True)
    sympy.simplify(sympy.Min(length, 512) + sympy.Max(length - 1, 0) // 2)


def count_sites(table: dict[str, Any], model_type: str) -> dict[str, int]:
    """Wrap each step, so that the returned dict fills as the optimizer runs."""
    sites: dict[str, int] = {}
    for step, owner in _owners(table[model_type][0]).items():
        _wrap(owner, step, sites)
    return sites


def _owners(optimizer_class: Any) -> dict[str, Any]:
    """Each step of a class, with the class whose method it is."""
    owners = {name: optimizer_class for name in dir(optimizer_class) if _STEP.fullmatch(name)}
    utilities = getattr(sys.modules.get("fusion_utils"), "FusionUtils", None)
    for name in _UTILITY_STEPS:
        if hasattr(utilities, name):
            owners[name] = utilities
    return owners


def _wrap(owner: Any, step: str, sites: dict[str, int]) -> None:
    method = getattr(owner, step)

    @functools.wraps(method)
    def counted(self: Any, *arguments: Any, **keywords: Any) -> Any:
        model = self if hasattr(self, "nodes") else self.model
        before = _nodes(model)
        earlier = sites.get(step, 0)
        sites[step] = earlier + 1  # a step that raises counts as having changed something
        result = method(self, *arguments, **keywords)
        sites[step] = earlier + _count_changes(before, _nodes(model))
        return result

    setattr(owner, step, counted)


def _nodes(model: Any) -> set[_Node]:
    return {_Node(node.op_type, tuple(node.input), tuple(node.output)) for node in model.nodes()}


def _count_changes(before: set[_Node], after: set[_Node]) -> int:
    """The new nodes, or else the rewired ones, or else the removed ones."""
    known = {(node.operator, node.outputs) for node in before}
    changed = [node for node in after - before if node.operator not in _HELPER_OPERATORS]
    new = [node for node in changed if (node.operator, node.outputs) not in known]
    return len(new) or len(changed) or len(before - after)
