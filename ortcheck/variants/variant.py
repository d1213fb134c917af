"""Defines `Variant`, one way to run a model.

ortcheck's comparisons are between two variants: a baseline, which is taken as correct, and a candidate. A "step" of a
variant is an ONNX Runtime optimizer or an offline tool's pass that can be disabled.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import CPU, Level, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Sample, Values


@dataclass(frozen=True)
class Setting:
    """An option, such as a session config entry, that can remove a mismatch without disabling any optimizer or pass."""

    key: str
    value: str
    ends_trade_off: bool = field(default=False, compare=False)
    """Whether this setting overrides a default that deliberately gives up accuracy for speed."""

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


@dataclass(frozen=True)
class Variant(ABC):
    """One way to run a model: the model, any tool that is applied to it, the runtime, and the session options.

    A subclass needs only `run` in order to be compared. For a mismatch to be traced to its cause, the subclass also
    needs steps that can be disabled (`suspects`, `without`), and may offer settings. Variants are immutable: methods
    such as `without` return a changed copy.
    """

    runtime: Runtime
    model: Model
    options: SessionOptions = UNOPTIMIZED

    max_reductions: ClassVar[int] = 500
    """The number of smaller models to try at most when reducing a fault. More take longer, but may reduce further."""

    @property
    def is_worth_a_long_search(self) -> bool:
        """Whether a fault deserves one run for each step, if disabling the steps together does not remove it."""
        return True

    @abstractmethod
    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        """Run the model on `samples`, and return the outputs or failures, with the graph that ran if it is available.

        Results are cached, so a repeated call does not run the model again.
        """

    @property
    def stage(self) -> Stage:
        """The stage that a fault of this variant is attributed to: the ONNX Runtime session, or an offline tool."""
        return Stage.SESSION

    @property
    def level(self) -> Level:
        """The graph optimization level that ONNX Runtime applies."""
        return self.options.level

    @property
    def is_on_cpu(self) -> bool:
        """Whether the model runs on the CPU execution provider."""
        return self.options.provider.name == CPU

    def with_provider(self, provider: Provider) -> Self:
        """Return a copy of this variant that uses the given execution provider and its provider options."""
        return replace(self, options=replace(self.options, provider=provider))

    def on(self, model: Model) -> Self:
        """Return a copy of this variant that runs `model`, such as a part or an edited copy of the original."""
        return replace(self, model=model)

    def product(self) -> Model | Failure:
        """Return the model that ONNX Runtime loads, after any offline tool has run, or that tool's `Failure`."""
        return self.model

    def script(self) -> str | None:
        """Return Python code that applies this variant's offline tool to the file `source` and writes `target`.

        Returns None if the variant uses no offline tool.
        """
        return None

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        """Return lists of the optimizers or passes that may have caused a mismatch in `outcome`, to try disabling.

        The first list has the most likely steps, and each later list is wider. Within a list, the steps are in the
        order in which they run. The result is empty if no step can be disabled.
        """
        return []

    def steps_that_created(self, outcome: Outcome, tensor: str) -> list[str]:
        """Return the optimizers or passes that are known to have created the node that computes `tensor` in `outcome`.

        The search for a culprit tries these before `suspects`. The result is empty if none is known.
        """
        return []

    def without(self, steps: Iterable[str]) -> Self:
        """Return a copy of this variant in which the given optimizers or passes are also disabled."""
        return self

    def is_lossy(self, step: str) -> bool:
        """Return True if the optimizer or pass `step` gives up accuracy on purpose."""
        return False

    def offered_settings(self) -> list[Setting]:
        """Return the settings that could remove a mismatch in this model, and so are worth trying."""
        return []

    def settings(self) -> list[Setting]:
        """Return the settings that this variant currently applies."""
        return []

    def with_settings(self, settings: Iterable[Setting]) -> Self:
        """Return a copy of this variant that applies exactly `settings`. For a repeated key, the last one is used."""
        return self

    def with_setting(self, setting: Setting) -> Self:
        """Return a copy of this variant that applies `setting` in addition to its current settings."""
        return self.with_settings([*self.settings(), setting])

    def __str__(self) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Recorded(Variant):
    """A variant that returns stored outputs for each sample instead of running the model.

    It has no graph, so only the model's outputs can be compared with it.
    """

    outputs: Mapping[Sample, Values | Failure] = field(default_factory=dict, compare=False)

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        return Outcome(runs={sample: self.outputs[sample] for sample in samples})
