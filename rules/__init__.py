"""Known faults, one file each. A file here is a rule; nothing else has to list it.

A rule's module has:

- a docstring, whose first paragraph is the explanation that users see;
- `EXAMPLE`, a model in ONNX text that has the pattern;
- `pattern(model, evidence)`, which yields a `Site` for each place where it applies;
- `rewrite(proto, site)`, which edits that place.

A rewrite is kept only where it is shown to be needed, and the result is proved like any other fix.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import ModelProto

from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Sample


@dataclass(frozen=True)
class Evidence:
    """What a pattern may consult besides the graph."""

    runtime: Runtime
    samples: Sequence[Sample]


@dataclass(frozen=True, eq=False)
class Site:
    nodes: frozenset[int]
    """The tags of the nodes concerned."""
    details: Any = None
    """Whatever the rule's rewrite needs to know."""


@dataclass(frozen=True)
class Rule:
    name: str
    explanation: str
    example: str
    pattern: Callable[[Model, Evidence], Iterable[Site]]
    rewrite: Callable[[ModelProto, Site], None]


@cache
def all_rules() -> tuple[Rule, ...]:
    rules = []
    for name in sorted(found.name for found in pkgutil.iter_modules(__path__)):
        module = importlib.import_module(f"{__name__}.{name}")
        explanation = " ".join(str(module.__doc__).split("\n\n")[0].split())
        rules.append(Rule(name, explanation, module.EXAMPLE, module.pattern, module.rewrite))
    return tuple(rules)
