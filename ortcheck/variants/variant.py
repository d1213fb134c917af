"""One way to run a model. Every question that ortcheck asks is a comparison of two of these."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from ortcheck.config.provider import Provider
from ortcheck.config.session_options import UNOPTIMIZED, SessionOptions
from ortcheck.graph.model import Model
from ortcheck.results import CPU, Level, Stage
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Sample


@dataclass(frozen=True)
class Setting:
    """A switch that can remove a difference while every step stays on."""

    key: str
    value: str
    ends_trade_off: bool = field(default=False, compare=False)
    """Whether the default that it overrides gives up accuracy for speed on purpose."""

    def __str__(self) -> str:
        return f"{self.key}={self.value}"


@dataclass(frozen=True)
class Variant(ABC):
    """A model, what is done to it, the runtime that runs it, and the session options.

    A subclass needs only `run` in order to be compared. To be blamed too, it has steps that can be left out
    (`suspects`, `without`), and perhaps settings. A variant never changes: these methods return another.
    """

    runtime: Runtime
    model: Model
    options: SessionOptions = UNOPTIMIZED

    most_reductions: ClassVar[int] = 500
    """How many smaller models it is worth trying on the way to a reproducer."""

    @abstractmethod
    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        """The outputs for each sample and, if it can be had, the graph that ran. Asking again costs no trial."""

    @property
    def stage(self) -> Stage:
        """Whose doing a fault of this variant is."""
        return Stage.SESSION

    @property
    def level(self) -> Level:
        """The optimization level that the runtime applies."""
        return self.options.level

    @property
    def is_on_cpu(self) -> bool:
        """Whether it runs on the reference's provider."""
        return self.options.provider.name == CPU

    def with_provider(self, provider: Provider) -> Self:
        """The same on another provider, or with other options for it."""
        return replace(self, options=replace(self.options, provider=provider))

    def on(self, model: Model) -> Self:
        """The same treatment of another model, such as a piece or an edited copy of this one."""
        return replace(self, model=model)

    def product(self) -> Model | Failure:
        """The file that the runtime is given."""
        return self.model

    def script(self) -> str | None:
        """Python that makes the product, from the file `source` into the file `target`, if it has to be made."""
        return None

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        """Steps to leave out, in running order: first the likely ones for this outcome, then ever wider lists."""
        return []

    def makers(self, outcome: Outcome, tensor: str) -> list[str]:
        """The steps that are known to have written the node which computes this tensor. They are tried first."""
        return []

    def without(self, steps: Iterable[str]) -> Self:
        """With these steps left out too."""
        return self

    def is_lossy(self, step: str) -> bool:
        """Whether a step gives up accuracy on purpose."""
        return False

    def offered_settings(self) -> list[Setting]:
        """Those that can matter to this model."""
        return []

    def settings(self) -> list[Setting]:
        """Those that are in force."""
        return []

    def with_settings(self, settings: Iterable[Setting]) -> Self:
        """With exactly these in force. Of two with one key, the later counts."""
        return self

    def with_setting(self, setting: Setting) -> Self:
        """With this one in force too."""
        return self.with_settings([*self.settings(), setting])

    def __str__(self) -> str:
        return type(self).__name__.lower()
