"""Loads the rules. A rule is a known fault, with the code that detects it and usually a rewrite that fixes it.

Each module in this folder is one rule, and is found automatically. The subfolder `fusions` holds the patterns that ONNX
Runtime should fuse, and `lowerings` holds operators rewritten with simpler operators.

A rule's module defines:

- A docstring. Its first paragraph is the explanation that users see. The first sentence must state the cause, because
  `ortcheck.torch` quotes that sentence alone.
- `EXAMPLE`: a model in ONNX text format that has the fault. It is omitted if the fault is in how the file stores data.
- `pattern(model, evidence)`: yields a `Site` for each place where the rule applies.
- `rewrite(proto, site)`: edits that place. It is omitted if no edit would be correct.
- `describe(model, site)`, if there is a rewrite: returns a past-tense phrase that tells the user what the rewrite did,
  such as "cast the int32 indices of /istft/ScatterND to int64". `model` is the model before the edit.
- `STAGE = Stage.MODEL`, if the fault occurs with optimization disabled. The rule's sites then make the verdict
  `broken`, so its pattern must rest on evidence. Other rules are tried only on a fault that was observed, and are kept
  only if they fix that fault.

A pattern must read the graph through `model.scopes`, not by bare tensor names: subgraphs and functions may reuse a
name, and a node in a function has different tensors and attributes at each call. A rewrite must be correct for all
calls.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from onnx import ModelProto, parser

from ortcheck.config.session_options import DEFAULTS, SessionOptions
from ortcheck.graph import tags
from ortcheck.graph.model import Model
from ortcheck.results import Kind, Origin, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Sample, Values


@dataclass(frozen=True)
class Evidence:
    """The runtime and the samples that a rule's pattern may use, in addition to the graph, to detect its fault."""

    runtime: Runtime
    samples: Sequence[Sample]
    """The samples on which the unoptimized model runs."""
    rejected: Mapping[Sample, Failure] = field(default_factory=dict)
    """The samples on which the unoptimized model fails, each with its failure."""
    edge_samples: Sequence[Sample] = ()
    """The edge-case samples on which the unoptimized model runs. They are not included in `samples`."""
    is_expected: Callable[[Model], bool] | None = None
    """A function that returns True if a model gives the `--expected` outputs. None without that option."""
    disputed: frozenset[str] = frozenset()
    """The labels of nodes where another ONNX Runtime release differs from this release and agrees with the lowering."""
    saturates: bool = False
    """Whether the user deploys on CPUs whose int8 sums saturate, so that those kernels must be cross-checked too."""
    shipped: SessionOptions = DEFAULTS
    """The optimization level and the disabled optimizers that the model is deployed with."""

    @property
    def given_first(self) -> list[Sample]:
        """The list of `samples`, reordered so that the samples given by the user come first."""
        return sorted(self.samples, key=lambda sample: sample.origin is not Origin.GIVEN)

    @property
    def refused(self) -> list[Sample]:
        """The failing samples that the model is required to run on.

        These are the failing samples given by the user. If there are none and no sample runs, all failing samples
        count.
        """
        given = [sample for sample in self.rejected if sample.origin is Origin.GIVEN]
        if given or self.samples:
            return given
        return list(self.rejected)

    def run(self, model: Model | str, values: Values) -> Values | None:
        """Run a model with optimization disabled, and return its outputs, or None if it fails.

        `model` may be a string in ONNX text format.
        """
        sample = Sample("", values)
        if isinstance(model, str):
            model = Model(parser.parse_model(model), self.runtime.folder)
        return self.runtime.run_uncached(model, [sample]).outputs(sample)


@dataclass(frozen=True, eq=False)
class Site:
    """A place in a model where a rule applies."""

    nodes: frozenset[int]
    """The tags (ids that follow a node through edits) of the affected nodes."""
    details: Any = None
    """Rule-specific data that the rule's `pattern` passes to its `rewrite` and `describe`."""
    kind: Kind = Kind.VALUES
    """The symptom, such as wrong values or a load error, of a fault that occurs with optimization disabled."""
    sample: Sample | None = None
    """A sample that shows the fault."""
    is_certain: bool = True
    """False if the fault is not confirmed, or only unusual or untested inputs reach it. It is then a warning."""
    can_rewrite: bool = True
    """False if the rule's edit is known not to work in this model."""
    is_undecided: bool = False
    """True if the user gave `sample`, and it is inconclusive whether the model's result on that sample is correct."""
    message: str = ""
    """The finding's message, for a fault that occurs with optimization disabled and has no runtime error to quote."""

    def label(self, model: Model) -> str:
        """Return the name of the site's first node for use in a message, with a count of any other nodes."""
        first, *others = tags.labels(model.proto, self.nodes) or ("a subgraph",)
        if others:
            noun = "node" if len(others) == 1 else "nodes"
            return f"{first} (and {len(others)} other {noun})"
        return first


@dataclass(frozen=True)
class Rule:
    """One known fault, holding the members of its module. The package docstring describes them."""

    name: str
    stage: Stage
    explanation: str
    example: str | None
    pattern: Callable[[Model, Evidence], Iterable[Site]]
    rewrite: Callable[[ModelProto, Site], None] | None
    describe: Callable[[Model, Site], str] | None
    """The function that describes the rewrite to the user. None if and only if `rewrite` is None."""


@cache
def rules_for(stage: str) -> tuple[Rule, ...]:
    """Return the rules for faults of the given `Stage`, sorted by name."""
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
