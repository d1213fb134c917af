"""Loads the patterns that ONNX Runtime can fuse. Each file here is one pattern, unless its name starts with `_`.

A site is a group of nodes that computes the pattern. A pattern's module defines:

- `NAME`: the name that `--require-fusion` accepts.
- `EXAMPLE`: a model in ONNX text format, with one site that fuses.
- `FUSED_INTO`: the operators that a site can be fused into.
- `find(graph)`: yields a `PatternSite` for each site, whichever operators the site is written with.

It may also define:

- `changes(graph, site)`: yields a `Change` for each property of the site that may prevent this fusion. Obstacles to any
  fusion, such as a second reader or another optimizer, are tested anyway and need not be listed.
- `is_unfused(site, optimized)`: returns True if the site is unfused although the optimized model lacks its nodes.
- `read_reason(graph, site)`: returns why a site is unfused, for a pattern that no edit can make fuse. It names no node,
  so that sites with the same reason are reported together.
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
    """One fusion pattern, holding the members of its module. The package docstring describes them."""

    name: str
    example: str
    fused_into: Collection[str]
    find: Callable[[Graph], Iterable[PatternSite]]
    changes: Callable[[Graph, PatternSite], Iterable[Change]]
    is_unfused: Callable[[PatternSite, Model], bool]
    read_reason: Callable[[Graph, PatternSite], str] | None


@cache
def patterns() -> tuple[Pattern, ...]:
    """Return all fusion patterns, sorted by file name."""
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_"))
    return tuple(map(_load, names))


def is_named_in(pattern: Pattern, names: Iterable[str]) -> bool:
    """Return True if the pattern's name is in `names`, ignoring case."""
    return pattern.name.lower() in map(str.lower, names)


def _load(name: str) -> Pattern:
    module = importlib.import_module(f"{__name__}.{name}")
    return Pattern(
        name=module.NAME,
        example=module.EXAMPLE,
        fused_into=module.FUSED_INTO,
        find=module.find,
        changes=getattr(module, "changes", lambda _graph, _site: ()),
        is_unfused=getattr(module, "is_unfused", lambda _site, _optimized: False),
        read_reason=getattr(module, "read_reason", None),
    )
