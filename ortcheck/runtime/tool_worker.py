"""Runs one offline optimizer for ortcheck, under the supervisor of `worker.py`. The second argument names the tool.

Each tool has a process of its own: they load top-level modules of the same names.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

if TYPE_CHECKING:
    from ortcheck.runtime import worker
else:
    import worker  # a neighbour of this script; the interpreter under test has no ortcheck

_STEP = re.compile(r"fuse_\w+|adjust_reshape_and_expand|clean_graph|(convert|merge)_\w*(conv|transpose)\w*")
_UTILITY_STEPS = ("remove_identity_nodes", "remove_useless_cast_nodes", "remove_useless_reshape_nodes")
_PLUMBING = ("Cast", "Constant", "ReduceSum", "Squeeze", "Unsqueeze")


def _classes() -> dict[str, Any]:
    """The optimizer's class for each model type."""
    if sys.argv[2] == "transformers":
        import onnx  # noqa: F401 - the optimizer would only miss these halfway through
        import sympy  # noqa: F401
        from onnxruntime.transformers.optimizer import MODEL_TYPES as table
    else:
        from onnxruntime_tools.transformers.optimizer import MODEL_CLASSES as table
    with contextlib.suppress(ImportError):
        importlib.import_module("shape_infer_helper")  # once here, and not in every trial
    return {name: entry[0] for name, entry in table.items()}


def _owners(cls: Any) -> dict[str, Any]:
    """Each step of a class, with the class whose method it is."""
    utilities = getattr(sys.modules.get("fusion_utils"), "FusionUtils", None)
    owners = {name: cls for name in dir(cls) if _STEP.fullmatch(name)}
    return {**owners, **{name: utilities for name in _UTILITY_STEPS if hasattr(utilities, name)}}


def _watch(owner: Any, name: str, sites: dict[str, int]) -> None:
    """Count what a step changes. One that raises counts as having changed something."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(self: Any, *arguments: Any, **keywords: Any) -> Any:
        model = self if hasattr(self, "nodes") else self.model
        earlier, before = sites.get(name, 0), _nodes(model)
        sites[name] = earlier + 1
        result = method(self, *arguments, **keywords)
        after = _nodes(model)
        known = {(op, outputs) for op, _, outputs in before}
        changed = [(op, outputs) for op, _, outputs in after - before if op not in _PLUMBING]
        new = [node for node in changed if node not in known]
        sites[name] = earlier + (len(new) or len(changed) or len(before - after))
        return result

    setattr(owner, name, watched)


def _nodes(model: Any) -> set[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    return {(node.op_type, tuple(node.input), tuple(node.output)) for node in model.nodes()}


def optimize(request: worker.Message) -> Iterator[worker.Message]:
    """Run the very lines that the report offers to the user."""
    source = Path(request["scratch"] + ".in.onnx")
    shutil.copyfile(request["model"], source)  # one tool writes a file that is named after its input
    sites: dict[str, int] = {}
    if sys.argv[2] != "onnxsim":
        for name, owner in _owners(_classes()[request["model_type"]]).items():
            _watch(owner, name, sites)
    try:
        exec(request["code"], {"source": str(source), "target": request["target"]})
    except Exception as error:
        yield {**worker.failure(error), "sites": sites}
    else:
        yield {"sites": sites}


def _describe() -> worker.Message:
    if sys.argv[2] == "onnxsim":
        from onnxsim import onnxsim_cpp2py_export

        return {"steps": {"": onnxsim_cpp2py_export._list_optimizers()}}
    return {"steps": {name: list(_owners(cls)) for name, cls in _classes().items()}}


if __name__ == "__main__":
    worker.serve(optimize, _describe)
