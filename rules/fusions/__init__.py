"""The patterns that ONNX Runtime can fuse, one file each. A file here is a pattern, unless its name starts with `_`.

A pattern's module has:

- `NAME`, which `--require-fusion` takes, and `EXAMPLE`, a model in ONNX text with one site that fuses;
- `FUSED_INTO`, the operators that a fused site ends up in;
- `find(graph)`, which yields a `PatternSite` for each place that computes the pattern, however it is spelt;
- `changes(graph, site)`, which yields a `Change` for each thing about a site that may keep it from fusing. What can
  stop any fusion, such as a second reader or another optimizer, is tried anyway;
- if need be, `is_left(site, optimized)`, for a site whose nodes are gone from the optimized model though it is unfused;
- if its misses cannot be explained by trial, `ADVICE`, a sentence that takes the place of the reason.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache

from ortcheck.graph.model import Model
from ortcheck.patterns.graph import Graph
from ortcheck.patterns.site import Change, PatternSite


@dataclass(frozen=True, eq=False)
class Pattern:
    """The parts of one pattern's module."""

    name: str
    example: str
    fused_into: Collection[str]
    find: Callable[[Graph], Iterable[PatternSite]]
    changes: Callable[[Graph, PatternSite], Iterable[Change]]
    is_left: Callable[[PatternSite, Model], bool]
    advice: str | None


@cache
def patterns() -> tuple[Pattern, ...]:
    """All of them, in the order of their files' names."""
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_"))
    return tuple(map(_load, names))


def is_among(pattern: Pattern, names: Iterable[str]) -> bool:
    """Whether the user named this pattern, in any case: GELU is Gelu."""
    return pattern.name.lower() in map(str.lower, names)


def _load(name: str) -> Pattern:
    module = importlib.import_module(f"{__name__}.{name}")
    return Pattern(
        name=module.NAME,
        example=module.EXAMPLE,
        fused_into=module.FUSED_INTO,
        find=module.find,
        changes=getattr(module, "changes", lambda _graph, _site: ()),
        is_left=getattr(module, "is_left", lambda _site, _optimized: False),
        advice=getattr(module, "ADVICE", None),
    )
