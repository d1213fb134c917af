"""Turns the traceback of a failed export into one line that names the operation and the module."""

import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from ortcheck.torch.pairs import NoRealFormError

_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parent)
_LONGEST_MESSAGE = 300
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_TORCHSCRIPT_LINE = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_TRACEBACK_LINE = re.compile(r'File "(.+)", line (\d+)')

_Frames = list[tuple[FrameType, int]]
"""Frames with their line numbers, the outermost first."""


@dataclass(frozen=True)
class _Location:
    """Where in the user's model an error arose. What is not known is empty."""

    operation: str
    module_path: str
    """As in `named_modules`, so empty for the top module."""
    source_line: str


def describe(error: BaseException, root: nn.Module) -> str:
    """One line, such as `aten::sinh in module 'head' (Head) at model.py:12: ...`. `root` is the top module."""
    chain = list(_causes(error))
    frames: _Frames = []
    for cause in chain:
        frames += traceback.walk_tb(cause.__traceback__)
    message = _first_line(chain[-1])
    location = _exported_node(frames, root) or _running_module(frames, root)
    if location is None:
        return message

    refused = [cause.operation for cause in chain if isinstance(cause, NoRealFormError)]
    operation = refused[0] if refused else location.operation
    place = f"in {_describe_module(location.module_path, root)}"
    if operation:
        place = f"{operation} {place}"
    if location.source_line:
        place += f" at {location.source_line}"
    return f"{place}: {message}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _describe_module(path: str, root: nn.Module) -> str:
    name = f"module {path!r}" if path else "the top module"
    module = dict(root.named_modules()).get(path)
    if module is None:
        return name
    return f"{name} ({type(module).__name__})"


def _exported_node(frames: _Frames, root: nn.Module) -> _Location | None:
    """For an error after the trace. Both exporters hold the node that they translate in a variable of that name."""
    for frame, _ in reversed(frames):
        node = frame.f_locals.get("node")
        if isinstance(node, torch._C.Node):
            scopes = [scope.rpartition("::")[2] for scope in node.scopeName().split("/")]
            lines = _TORCHSCRIPT_LINE.findall(str(node.sourceRange()))
            return _Location(node.kind(), _path_of(scopes, root), _users_line(lines))
        if isinstance(node, torch.fx.Node) and node.op == "call_function":
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            innermost_path = paths[-1] if paths else ""
            lines = _TRACEBACK_LINE.findall(node.meta.get("stack_trace") or "")
            return _Location(str(node.target), innermost_path, _users_line(lines[::-1]))
    return None


def _path_of(scopes: list[str], root: nn.Module) -> str:
    """A TorchScript scope is the end of a module's path, and may overlap the one before it, as in stem/stem.0."""
    all_paths = [path for path, _ in root.named_modules()]
    path = ""
    for scope in scopes:
        if not scope:
            continue
        inside = [other for other in all_paths if not path or other.startswith(f"{path}.")]
        matching = [other for other in inside if other == scope or other.endswith(f".{scope}")]
        path = min(matching, key=len, default=scope)
    return path


def _running_module(frames: _Frames, root: nn.Module) -> _Location | None:
    """For an error during the trace: the innermost module of the user's that has a method on the stack."""
    paths_by_id = {id(module): path for path, module in root.named_modules()}
    lines = [(frame.f_code.co_filename, str(number)) for frame, number in reversed(frames)]
    for frame, _ in reversed(frames):
        owner_id = id(frame.f_locals.get("self"))
        if owner_id in paths_by_id:
            return _Location("", paths_by_id[owner_id], _users_line(lines))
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
