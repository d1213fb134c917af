"""List the steps of ONNX Runtime's offline transformer optimizer, and count the places that each step changes.

A step is a method of the optimizer, such as `fuse_attention`. This module runs in the tool's worker process, which
cannot import ortcheck, so it has a small graph diff of its own. It must run on Python 3.8.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
from typing import Any, NamedTuple

_STEP = re.compile(r"fuse_\w+|adjust_reshape_and_expand|clean_graph|(convert|merge)_\w*(conv|transpose)\w*")
_UTILITY_STEPS = ("remove_identity_nodes", "remove_useless_cast_nodes", "remove_useless_reshape_nodes")
# A fusion may add these operators next to its fused node. They are not counted as changed places.
_HELPER_OPERATORS = ("Cast", "Constant", "ReduceSum", "Squeeze", "Unsqueeze")


class _Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def steps_by_type(table: dict[str, Any]) -> dict[str, list[str]]:
    """Return the names of the optimizer's steps for each model type, and import its slow dependencies.

    `table` is the optimizer's own table of model types, in which each entry starts with the optimizer class.
    """
    with contextlib.suppress(ImportError):
        importlib.import_module("shape_infer_helper")  # imported once here instead of in every trial
        _warm_up_sympy()
    return {model_type: list(_step_classes(entry[0])) for model_type, entry in table.items()}


def _warm_up_sympy() -> None:
    """Run one symbolic comparison, so that forked trials inherit sympy's lazy imports and caches.

    The first comparison is slow, and symbolic shape inference makes one for every Slice.
    """
    sympy = importlib.import_module("sympy")
    length = sympy.Symbol("length", integer=True, nonnegative=True)
    sympy.simplify(sympy.Min(length, 512) + sympy.Max(length - 1, 0) // 2)


def count_sites(table: dict[str, Any], model_type: str) -> dict[str, int]:
    """Instrument the optimizer's steps, and return a dict that counts each step's changes as the optimizer runs."""
    sites: dict[str, int] = {}
    for step, owner in _step_classes(table[model_type][0]).items():
        _wrap(owner, step, sites)
    return sites


def _step_classes(optimizer_class: Any) -> dict[str, Any]:
    """Map the name of each step of an optimizer class to the class that defines the step's method."""
    owners = {name: optimizer_class for name in dir(optimizer_class) if _STEP.fullmatch(name)}
    utilities = getattr(sys.modules.get("fusion_utils"), "FusionUtils", None)
    for name in _UTILITY_STEPS:
        if hasattr(utilities, name):
            owners[name] = utilities
    return owners


def _wrap(owner: Any, step: str, sites: dict[str, int]) -> None:
    """Replace the method `step` of `owner` with a wrapper that adds its number of changes to `sites`."""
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
    """Return the number of new nodes; if there are none, of rewired nodes; if none either, of removed nodes."""
    known = {(node.operator, node.outputs) for node in before}
    changed = [node for node in after - before if node.operator not in _HELPER_OPERATORS]
    new = [node for node in changed if (node.operator, node.outputs) not in known]
    return len(new) or len(changed) or len(before - after)
