"""Names the module and the line of the user's model that a traceback or a stack is at."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from ortcheck.torch.pairs import NoRealFormError

_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parent)
_PATH_IN_FLAT = "_call.module"  # what dynamo calls the top module, which it finds inside `call.Flat`
_LONGEST_MESSAGE = 300
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_TORCHSCRIPT_LINE = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_TRACEBACK_LINE = re.compile(r'File "(.+)", line (\d+)')

_Frames = list[tuple[FrameType, int]]
"""Frames with their line numbers, the outermost first."""


class Locator:
    """Puts a place in one model into words, such as `in module 'head' (Head) at model.py:12`."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = dict(root.named_modules())
        self._paths_by_id = {id(module): path for path, module in self._modules.items()}

    def running(self, frames: _Frames) -> str | None:
        """While the model runs: the innermost of its modules that has a method on the stack."""
        lines = [(frame.f_code.co_filename, str(number)) for frame, number in reversed(frames)]
        for frame, _ in reversed(frames):
            owner_id = id(frame.f_locals.get("self"))
            if owner_id in self._paths_by_id:
                return self._place(self._paths_by_id[owner_id], lines)
        return None

    def of_node(self, node: torch._C.Node | torch.fx.Node) -> str:
        """After the trace: where a node of either exporter's graph came from."""
        if isinstance(node, torch._C.Node):
            scopes = [scope.rpartition("::")[2] for scope in node.scopeName().split("/")]
            return self._place(self._path_of(scopes), _TORCHSCRIPT_LINE.findall(str(node.sourceRange())))
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        lines = _TRACEBACK_LINE.findall(node.meta.get("stack_trace") or "")
        path = paths[-1] if paths else ""
        return self._place(path.removeprefix(_PATH_IN_FLAT).lstrip("."), lines[::-1])

    def _place(self, path: str, innermost_first: list[tuple[str, str]]) -> str:
        place = f"in module {path!r}" if path else "in the top module"
        if path in self._modules:
            place += f" ({type(self._modules[path]).__name__})"
        if line := _users_line(innermost_first):
            place += f" at {line}"
        return place

    def _path_of(self, scopes: list[str]) -> str:
        """A TorchScript scope is the end of a module's path, and may overlap the one before it, as in stem/stem.0."""
        path = ""
        for scope in scopes:
            if not scope:
                continue
            inside = [other for other in self._modules if not path or other.startswith(f"{path}.")]
            matching = [other for other in inside if other == scope or other.endswith(f".{scope}")]
            path = min(matching, key=len, default=scope)
        return path


def describe(error: BaseException, root: nn.Module) -> str:
    """One line, such as `aten::sinh in module 'head' (Head) at model.py:12: ...`. `root` is the top module."""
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
    while error is not None:
        yield error
        error = error.__cause__


def _node_in_translation(frames: _Frames) -> torch._C.Node | torch.fx.Node | None:
    """Both exporters hold the node that they translate in a variable of that name."""
    for frame, _ in reversed(frames):
        node = frame.f_locals.get("node")
        if isinstance(node, torch._C.Node) or (isinstance(node, torch.fx.Node) and node.op == "call_function"):
            return node
    return None


def _users_line(innermost_first: list[tuple[str, str]]) -> str:
    """Of pairs of file and line number, the first that is neither torch's nor ours."""
    for file, number in innermost_first:
        path = Path(file)
        if not any(path.is_relative_to(folder) for folder in _NOT_THE_USERS):
            return f"{path.name}:{number}"
    return ""


def _first_line(error: BaseException) -> str:
    text = _COLOUR_CODE.sub("", str(error))
    text = text.partition("  [Caused by")[0].strip()
    text = re.sub(r":\n\s*(- )?", ": ", text)  # what a colon announces belongs to the line
    line = text.partition("\n")[0]
    return line[:_LONGEST_MESSAGE].rstrip(". ") or type(error).__name__
