"""The interface that every check implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from ortcheck.checks.result import CheckResult, Results
from ortcheck.checks.task import Task


class Check(ABC):
    """One test of a model. The same object checks the user's model first, and then each proposed fix."""

    name: str = ""
    """The name of the check in messages, such as `--reference`. Empty for the checks that always run."""
    column: str = ""
    """The heading of the check's column in the table of results. Empty if its results fill other columns."""
    is_requested: bool = True
    """False for a check that only runs by default. The model can pass even if that check cannot be completed."""

    is_prerequisite: ClassVar[bool] = False
    """Whether the whole run stops if this check cannot be completed."""
    depends_on_options: ClassVar[bool] = True
    """Whether the result depends on the session options. If not, it is reused when only the options change."""
    converts: ClassVar[bool] = False
    """Whether the check tests a converted model, such as an offline tool's output. Its fix is a separate file."""
    covers_conversions: ClassVar[bool] = False
    """Whether a fixed converted model (see `converts`) must pass this check too."""

    @classmethod
    def select(cls, task: Task) -> Sequence[Self]:
        """Return the instances of this check that the user's settings ask for. Raise `UsageError` for a bad option."""
        return [cls()]

    def prefetch(self, task: Task) -> None:  # noqa: B027 - most checks have nothing to do ahead
        """Start work that `run` will need. This is called in a separate thread while earlier checks run."""

    @abstractmethod
    def run(self, task: Task, earlier: Results) -> CheckResult | None:
        """Check the task's model, given the results of the checks that ran before this one.

        Return None if an earlier result leaves nothing to check, for example because the model does not load. Raise
        `UncheckedError` if the check cannot be completed.
        """
