"""The interface of a check."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task


class Check(ABC):
    """One question about a model. The same object asks it of the user's model, and then of each fix."""

    name: str = ""
    """What messages call it, such as `--reference`. The checks that always run need no name."""
    is_requested: bool = True
    """False for a check that is tried by default, and that a pass does not depend on."""

    is_prerequisite: ClassVar[bool] = False
    """Whether the other checks are pointless if this one cannot be completed."""
    depends_on_options: ClassVar[bool] = True
    """If not, its result holds for the same model under other session options."""
    converts: ClassVar[bool] = False
    """Whether it is about a converted form of the model. Its remedies are then files beside the fixed model."""
    covers_conversions: ClassVar[bool] = False
    """Whether those files must pass it too."""

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        """Return the checks of this kind that the settings ask for. Raises `UsageError` for a bad option."""
        return [cls()]

    def prefetch(self, task: Task) -> None:  # noqa: B027 - most checks have nothing to do ahead
        """Start work that `run` will need. It is called in a thread of its own, while earlier checks run."""

    @abstractmethod
    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        """Answer the question. It may raise `UncheckedError`.

        Return None if an earlier result leaves nothing to check, as when the model does not load.
        """
