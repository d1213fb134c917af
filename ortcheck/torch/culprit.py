"""Turns the traceback of a failed export into one line that names the operation and the module."""

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from ortcheck.torch.pairs import NoRealFormError

_NOT_THE_USERS = (Path(torch.__file__).parent, Path(__file__).parent)
_LONGEST = 300


def describe(error: BaseException, root: nn.Module) -> str:
    chain = list(_causes(error))
    frames = [frame for cause in chain for frame in traceback.walk_tb(cause.__traceback__)]
    operation, path, line = _exported_node(frames, root) or _running_module(frames, root)
    operation = next((cause.operation for cause in chain if isinstance(cause, NoRealFormError)), operation)
    message = _first_line(chain[-1])
    if path is None:
        return message
    module = dict(root.named_modules()).get(path)
    kind = f" ({type(module).__name__})" if module is not None else ""
    place = f"module {path!r}{kind}" if path else f"the top module{kind}"
    return f"{f'{operation} ' if operation else ''}in {place}{f' at {line}' if line else ''}: {message}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _exported_node(frames: list[tuple[FrameType, int]], root: nn.Module) -> tuple[str, str, str] | None:
    """Both exporters hold the node that they are translating in a variable of that name."""
    for frame, _ in reversed(frames):
        node = frame.f_locals.get("node")
        if isinstance(node, torch._C.Node):
            scopes = [scope.rpartition("::")[2] for scope in node.scopeName().split("/")]
            places = re.findall(r"^(.+)\((\d+)\): ", str(node.sourceRange()), re.MULTILINE)
            return node.kind(), _path_of(scopes, root), _users_line(places)
        if isinstance(node, torch.fx.Node) and node.op == "call_function":
            paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            places = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
            return str(node.target), paths[-1] if paths else "", _users_line(places[::-1])
    return None


def _path_of(scopes: list[str], root: nn.Module) -> str:
    """A scope is the end of a path, and may overlap the one before it, as in stem/stem.0."""
    path, paths = "", [path for path, _ in root.named_modules()]
    for scope in filter(None, scopes):
        inside = [other for other in paths if not path or other.startswith(f"{path}.")]
        path = min((other for other in inside if f".{other}".endswith(f".{scope}")), key=len, default=scope)
    return path


def _running_module(frames: list[tuple[FrameType, int]], root: nn.Module) -> tuple[str, str | None, str]:
    paths = {id(module): path for path, module in root.named_modules()}
    owners = [paths[key] for frame, _ in frames if (key := id(frame.f_locals.get("self"))) in paths]
    places = [(frame.f_code.co_filename, str(line)) for frame, line in reversed(frames)]
    return "", owners[-1] if owners else None, _users_line(places)


def _users_line(innermost_first: list[tuple[str, str]]) -> str:
    for file, line in innermost_first:
        if not any(map(Path(file).is_relative_to, _NOT_THE_USERS)):
            return f"{Path(file).name}:{line}"
    return ""


def _first_line(error: BaseException) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).partition("  [Caused by")[0].strip()
    line = re.sub(r":\n\s*(- )?", ": ", text).partition("\n")[0]  # with what a colon announces
    return line[:_LONGEST].rstrip(". ") or type(error).__name__
