"""What the user asked for."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ortcheck.errors import UsageError, suggest

TOOLS = ("transformers", "onnxruntime-tools", "onnxsim", "none")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Settings:
    """The options of one check, under the names that the command line gives them."""

    inputs: tuple[Path, ...] = ()
    expected: tuple[Path, ...] = ()
    shape: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dim: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    samples: int | None = None
    seed: int = 0
    atol: float | None = None
    rtol: float | None = None
    tool: tuple[str, ...] = ()
    model_type: str | None = None
    strict: bool = False
    fix: bool = True
    jobs: int = field(default_factory=lambda: min(cores(), 4))
    timeout: float = 120

    def __post_init__(self) -> None:
        for name, least in (("samples", 1), ("seed", 0), ("atol", 0), ("rtol", 0), ("jobs", 1), ("timeout", 0.001)):
            value = getattr(self, name)
            if value is not None and not least <= value < 2**63:
                raise UsageError(f"--{name} cannot be {value}; give a number of at least {least}.")
        for name in self.tool:
            if name not in TOOLS:
                raise UsageError(f"--tool: there is no {name!r}; {suggest(name, TOOLS)}")
        if "none" in self.tool and len(set(self.tool)) > 1:
            raise UsageError("--tool none cannot go with another --tool; drop one of them.")
        if self.expected and not self.inputs:
            raise UsageError("--expected needs the samples that it belongs to; add --inputs.")


def parse_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for text in texts:
        name, _, dims = text.rpartition(":")
        if not name or not re.fullmatch(r"\s*([\[(]\s*[\])]|[\[(]?\s*\d+(\s*[xX,×]\s*\d+)*,?\s*[\])]?)\s*", dims):  # noqa: RUF001
            raise UsageError(f"cannot read --shape {text!r}; write it as NAME:1x3x224x224.")
        shapes[name] = tuple(map(int, re.findall(r"\d+", dims)))
    return shapes


def parse_dims(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    dims = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"\s*\d+(\s*,\s*\d+)*\s*", sizes):
            raise UsageError(f"cannot read --dim {text!r}; write it as NAME=8 or NAME=8,64.")
        dims[name] = tuple(map(int, sizes.split(",")))
    return dims
