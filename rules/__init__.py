"""Known faults, one file each. A file here is a rule; nothing else has to list it.

The patterns that should be fused have a folder of their own, `fusions`, and so have the `lowerings` of operators.

A rule's module has:

- a docstring, whose first paragraph is the explanation that users see;
- `EXAMPLE`, a model in ONNX text that has the pattern, unless the fault is in how the file stores its data;
- `pattern(model, evidence)`, which yields a `Site` for each place where it applies;
- `rewrite(proto, site)`, which edits that place, unless no edit is sound;
- `describe(model, site)`, if it has a rewrite, which tells the user what that did: a phrase in the past tense that
  is true of the edit, such as "cast the int32 indices of /istft/ScatterND to int64". `model` is the unedited one;
- `STAGE = Stage.MODEL` if the fault is there with optimization off. Its sites then make the verdict `broken`, so its
  pattern must rest on evidence. Other rules are tried only on a fault that was seen, and kept only if they cure it.

A pattern reads the graph through `model.scopes`, never by bare names: scopes may share a name, and a node in a function
has other tensors and attributes at each call. A rewrite must be right for all of a node's uses.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from onnx import ModelProto, parser

from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values


@dataclass(frozen=True)
class Evidence:
    """What a pattern may consult besides the graph."""

    runtime: Runtime
    samples: Sequence[Sample]
    rejected: Mapping[Sample, Failure] = field(default_factory=dict)
    """Other samples, on which the model fails unoptimized."""
    edge_samples: Sequence[Sample] = ()
    """Those that run. They are not among `samples`."""
    is_expected: Callable[[Model], bool] | None = None
    """With `--expected`: whether a model gives those outputs."""
    disputed: frozenset[str] = frozenset()
    """The nodes on which another release differs from this one, and agrees with their lowering."""

    @property
    def given_first(self) -> list[Sample]:
        """`samples`, with the user's own at the front."""
        return sorted(self.samples, key=lambda sample: sample.origin is not Origin.GIVEN)

    @property
    def refused(self) -> list[Sample]:
        """The rejected samples that must run: the user's, or all if no other does."""
        given = [sample for sample in self.rejected if sample.origin is Origin.GIVEN]
        return given if given or self.samples else list(self.rejected)

    def run(self, model: Model | str, values: Values) -> Values | None:
        """The unoptimized outputs of a model, which may be ONNX text; None if it fails."""
        sample = Sample("", values)
        if isinstance(model, str):
            model = Model(parser.parse_model(model), self.runtime.folder)
        return self.runtime.run_afresh(model, [sample]).outputs(sample)


@dataclass(frozen=True, eq=False)
class Site:
    """A place in a model where a rule applies."""

    nodes: frozenset[int]
    """The tags of the nodes concerned."""
    details: Any = None
    """Whatever the rule's rewrite needs to know."""
    kind: Kind = Kind.VALUES
    """How a fault of the model itself shows."""
    sample: Sample | None = None
    """One that shows the fault."""
    is_certain: bool = True
    """False if other inputs than those tried would be needed to reach the fault, or it is not proved."""
    can_rewrite: bool = True
    """False if the rule's edit is known not to work in this model."""
    is_undecided: bool = False
    """Whether `sample` is the user's, and it cannot be told if the model is right on it."""
    message: str = ""
    """What was seen, for a fault of the model itself that is no failure."""

    def label(self, model: Model) -> str:
        """The site's nodes as the user knows them: the first by name, and the others by their number."""
        first, *others = tags.labels(model.proto, self.nodes) or ("a subgraph",)
        if others:
            return f"{first} and {len(others)} more"
        return first


@dataclass(frozen=True)
class Rule:
    """The parts of one rule's module."""

    name: str
    stage: Stage
    explanation: str
    example: str | None
    pattern: Callable[[Model, Evidence], Iterable[Site]]
    rewrite: Callable[[ModelProto, Site], None] | None
    describe: Callable[[Model, Site], str] | None
    """None exactly if `rewrite` is."""


@cache
def rules_for(stage: str) -> tuple[Rule, ...]:
    """The rules for faults of one `Stage`, in the order of their names."""
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if not found.ispkg)
    return tuple(rule for rule in map(_load, names) if rule.stage == stage)


def _load(name: str) -> Rule:
    module = importlib.import_module(f"{__name__}.{name}")
    first_paragraph = str(module.__doc__).split("\n\n")[0]
    rewrite = getattr(module, "rewrite", None)
    return Rule(
        name=name,
        stage=Stage(getattr(module, "STAGE", Stage.SESSION)),
        explanation=" ".join(first_paragraph.split()),
        example=getattr(module, "EXAMPLE", None),
        pattern=module.pattern,
        rewrite=rewrite,
        describe=module.describe if rewrite else None,
    )
