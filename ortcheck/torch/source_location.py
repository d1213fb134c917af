"""Finds the submodule and source line of the user's model that an exception, a call stack or a graph node refers to."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from ortcheck.torch.pairs import NoRealFormError

_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)
_PATH_IN_FLAT = "_call.module"  # the dynamo exporter's path for the user's module inside the `call.Flat` wrapper
_MAX_MESSAGE_LENGTH = 300  # characters; keeps the line for each failed attempt readable
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_TORCHSCRIPT_LINE = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_TRACEBACK_LINE = re.compile(r'File "(.+)", line (\d+)')

_Frames = list[tuple[FrameType, int]]
"""Stack frames with their line numbers, the outermost first."""


class Locator:
    """A formatter for locations in one PyTorch model, such as `in module 'head' (Head) at model.py:12`."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = dict(root.named_modules())
        self._paths_by_id = {id(module): path for path, module in self._modules.items()}

    def running(self, frames: _Frames) -> str | None:
        """Return the location of the innermost submodule that has a method running in the stack `frames`.

        Returns None if no frame belongs to the model.
        """
        lines = [(frame.f_code.co_filename, str(number)) for frame, number in reversed(frames)]
        for frame, _ in reversed(frames):
            owner_id = id(frame.f_locals.get("self"))
            if owner_id in self._paths_by_id:
                return self._place(self._paths_by_id[owner_id], lines)
        return None

    def of_node(self, node: torch._C.Node | torch.fx.Node) -> str:
        """Return the location in the user's model that produced `node`, a node of a TorchScript or FX graph."""
        if isinstance(node, torch._C.Node):
            scopes = [scope.rpartition("::")[2] for scope in node.scopeName().split("/")]
            return self._place(self._path_of(scopes), _TORCHSCRIPT_LINE.findall(str(node.sourceRange())))
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        lines = _TRACEBACK_LINE.findall(node.meta.get("stack_trace") or "")
        path = paths[-1] if paths else ""
        return self._place(path.removeprefix(_PATH_IN_FLAT).lstrip("."), lines[::-1])

    def _place(self, path: str, innermost_first: list[tuple[str, str]]) -> str:
        """Format a location from a submodule's `path` and from (file, line number) pairs, the innermost call first."""
        place = f"in module {path!r}" if path else "in the top module"
        if path in self._modules:
            place += f" ({type(self._modules[path]).__name__})"
        if line := _users_line(innermost_first):
            place += f" at {line}"
        return place

    def _path_of(self, scopes: list[str]) -> str:
        """Convert the nested scope names of a TorchScript node to the dotted path of the submodule that produced it.

        Each scope name is the end of a submodule's path, and may overlap the previous one, as in `stem/stem.0`.
        """
        path = ""
        for scope in scopes:
            if not scope:
                continue
            inside = [other for other in self._modules if not path or other.startswith(f"{path}.")]
            matching = [other for other in inside if other == scope or other.endswith(f".{scope}")]
            path = min(matching, key=len, default=scope)
        return path


def describe(error: BaseException, root: nn.Module) -> str:
    """Summarize an exception in one line, with the operator and the location in the user's model if they are known.

    An example is `aten::sinh in module 'head' (Head) at model.py:12: ...`. `root` is the top module.
    """
    chain = list(_causes(error))
    frames: _Frames = []
    for cause in chain:
        frames += traceback.walk_tb(cause.__traceback__)
    message = _first_line(chain[-1])
    locator = Locator(root)
    node = _node_in_translation(frames)
    place = locator.running(frames) if node is None else locator.of_node(node)
    if place is None:
        return message

    operations = [cause.operation for cause in chain if isinstance(cause, NoRealFormError)]
    if node is not None:
        operations.append(node.kind() if isinstance(node, torch._C.Node) else str(node.target))
    return " ".join([*operations[:1], f"{place}: {message}"])


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and then each exception in its `__cause__` chain."""
    while error is not None:
        yield error
        error = error.__cause__


def _node_in_translation(frames: _Frames) -> torch._C.Node | torch.fx.Node | None:
    """Return the graph node that an exporter was translating to ONNX in the stack `frames`, or None if there is none.

    Both exporters keep the current node in a local variable named `node`.
    """
    for frame, _ in reversed(frames):
        node = frame.f_locals.get("node")
        if isinstance(node, torch._C.Node) or (isinstance(node, torch.fx.Node) and node.op == "call_function"):
            return node
    return None


def _users_line(innermost_first: list[tuple[str, str]]) -> str:
    """Return `file.py:line` for the first (file, line number) pair outside PyTorch and this package, or else ""."""
    for file, number in innermost_first:
        path = Path(file)
        if not any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f"{path.name}:{number}"
    return ""


def _first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, shortened and without color codes, or else its type name."""
    text = _COLOUR_CODE.sub("", str(error))
    text = text.partition("  [Caused by")[0].strip()
    text = re.sub(r":\n\s*(- )?", ": ", text)  # a line that ends in a colon continues on the next line
    line = text.partition("\n")[0]
    return line[:_MAX_MESSAGE_LENGTH].rstrip(". ") or type(error).__name__
