"""What all offline tools have in common. Each writes a new model, which then runs with optimization off.

A tool is one file in `tools/`, named as `--tool` takes it with `_` for `-`, that holds one subclass of `Tool`.
Nothing else lists it. `tools/onnxsim.py` is a short example.
"""

import importlib
import logging
import shutil
import sys
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from ortcheck.config.settings import Settings, tool_names
from ortcheck.errors import UncheckedError, UsageError
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.graph.save import ONE_FILE
from ortcheck.results import Kind, Stage
from ortcheck.runtime.pool import Pool
from ortcheck.runtime.protocol import failure_of
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Failure, Outcome, Sample
from ortcheck.variants.variant import Setting, Variant

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolResult:
    """What one run of a tool made of a model."""

    result: Model | Failure
    sites: dict[str, int] = field(default_factory=dict)
    """For each step that ran, at how many places it changed the graph. Empty if the tool does not tell."""


@dataclass(frozen=True)
class Tool(Variant):
    """A subclass gives `title`, `setup` and `script`. The other public methods have defaults that it may override."""

    skipped: frozenset[str] = frozenset()
    """The steps that `script` must leave out."""
    applied: frozenset[Setting] = frozenset()
    """The settings that `script` must apply."""
    _conversions: dict[object, ToolResult] = field(default_factory=dict, compare=False)

    title: ClassVar[str]
    """What users read."""
    setup: ClassVar[str]
    """Python that the tool's own process runs once. It imports the tool, and binds `steps` to their names, in order."""
    remedy: ClassVar[str] = "install it beside ortcheck"
    """What to do if `setup` fails."""
    lowers_precision: ClassVar[bool] = False
    """If so, no region keeps its values, and `checks/float16` judges its result."""
    most_reductions = 30

    @abstractmethod
    def script(self) -> str:
        """Python that reads the file `source` and writes the file `target`. Reports offer these very lines."""

    def recipe(self) -> str:
        """What a user runs to get this variant's product from `model.onnx`."""
        return 'source, target = "model.onnx", "optimized.onnx"\n' + self.script()

    def site_counter(self) -> str | None:
        """Python that runs before `script`, and binds `sites` to a dict in which each step's changes get counted."""
        return None

    def arguments(self) -> dict[str, str | int]:
        """What the tool was told about the model, for the report."""
        return {}

    def title_of(self, step: str) -> str:
        """What users know a step as."""
        return step

    def steps(self) -> list[str]:
        """All that can be left out, in running order."""
        return list(self.offered_steps(self.runtime))

    @classmethod
    def name(cls) -> str:
        """As `--tool` takes it."""
        return cls.__module__.rpartition(".")[2].replace("_", "-")

    @classmethod
    def is_default(cls, model: Model, settings: Settings) -> bool:
        """Whether a check without `--tool` tries this one."""
        return False

    @classmethod
    def check_settings(cls, runtime: Runtime, settings: Settings) -> None:
        """Raise `UsageError` before the work, if an option that is meant for this tool is wrong."""

    @classmethod
    def for_model(cls, runtime: Runtime, model: Model, samples: Sequence[Sample], settings: Settings) -> Self:
        """The tool as a user would call it on this model. Raises `UncheckedError` if it cannot start."""
        cls.offered_steps(runtime)
        return cls(runtime, model)

    @classmethod
    def interpreter(cls, runtime: Runtime) -> str:
        """The Python that has the tool."""
        return sys.executable

    @classmethod
    def why_not_started(cls, runtime: Runtime, reason: str, missing_module: str) -> str:
        """The message for a `setup` that raised."""
        return f"{cls.name()} cannot start ({reason}); {cls.remedy}."

    # What follows is the same for every tool.

    @classmethod
    def start(cls, runtime: Runtime) -> Pool:
        """Start the tool's process, if it does not run yet, without waiting for it."""
        return runtime.tool_pool(cls.interpreter(runtime), cls.setup)

    @classmethod
    def offered_steps(cls, runtime: Runtime) -> Any:
        """What `setup` bound to `steps`. Raises `UncheckedError` if it failed."""
        greeting = cls.start(runtime).greeting
        if "steps" not in greeting:
            reason = " ".join(greeting["message"].split())[:200]
            raise UncheckedError(cls.why_not_started(runtime, reason, greeting.get("module") or ""))
        if greeting["steps"] is None:
            raise UncheckedError(f"the `setup` of {cls.name()} does not bind `steps`; correct its file.")
        return greeting["steps"]

    @property
    def stage(self) -> Stage:
        return Stage(self.name())

    @property
    def needs_external_data(self) -> bool:
        """Whether `script` must save the weights in a file of their own."""
        return self.model.weight_bytes >= ONE_FILE

    def run(self, samples: Sequence[Sample], timeout: float | None = None) -> Outcome:
        conversion = self.convert(timeout)
        if isinstance(conversion.result, Failure):
            outcome = Outcome(conversion.result)
        else:
            outcome = self.runtime.run(conversion.result, samples, self.options, save=True, timeout=timeout)
        fired = tuple(step for step, sites in conversion.sites.items() if sites)
        return replace(outcome, steps=tuple(conversion.sites), fired=fired)

    def product(self) -> Model | Failure:
        return self.convert().result

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        everything = dict.fromkeys([*outcome.steps, *self.steps()])
        return [list(steps) for steps in (outcome.fired, everything) if steps]

    def without(self, steps: Iterable[str]) -> Self:
        return replace(self, skipped=self.skipped.union(steps))

    def settings(self) -> list[Setting]:
        return sorted(self.applied, key=str)

    def with_settings(self, settings: Iterable[Setting]) -> Self:
        by_key = {setting.key: setting for setting in settings}
        return replace(self, applied=frozenset(by_key.values()))

    def convert(self, timeout: float | None = None) -> ToolResult:
        """Run the tool, unless its result is known."""
        key = (self.model.path, self.skipped, self.applied)
        limit = timeout or self.runtime.timeout
        known = self._conversions.get(key)
        if known and not (isinstance(known.result, Failure) and known.result.may_end_within(limit)):
            return known
        start = time.monotonic()
        conversion = self._run_script(limit)
        ending = "failed" if isinstance(conversion.result, Failure) else "wrote a model"
        logger.debug("%s %s in %.2f s", self, ending, time.monotonic() - start)
        self._conversions[key] = conversion
        return conversion

    def _run_script(self, timeout: float) -> ToolResult:
        scratch = self.runtime.folder / uuid.uuid4().hex
        scratch.mkdir()
        target = scratch / "optimized.onnx"
        request = {
            "model": str(self.model.path),
            "target": str(target),
            "site_counter": self.site_counter() or "",
            "script": self.script(),
            "scratch": str(scratch),
            "timeout": timeout,
        }
        try:
            event = self.start(self.runtime).ask(request)[0]
            if "failure" in event:
                return ToolResult(self._failure(event), event.get("sites", {}))
            return ToolResult(load(target, self.runtime.folder, is_new=False), event["sites"])
        except UsageError:
            return ToolResult(Failure(Kind.LOAD_ERROR, f"{self.name()} wrote a file that is no model"))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _failure(self, event: Mapping[str, Any]) -> Failure:
        failure = failure_of(dict(event), Kind.CRASH)
        if "exception" in event:
            return replace(
                failure,
                message=f"{self.name()} raised {event['exception']}: {failure.message}",
                exception=event["exception"],
            )
        return failure

    def __str__(self) -> str:
        words = [self.name()]
        if self.skipped:
            words.append(f"without {', '.join(sorted(self.skipped))}")
        words.extend(f"with {setting}" for setting in self.settings())
        return " ".join(words)


def named(name: str) -> type[Tool]:
    """The tool that `--tool` calls so."""
    module = importlib.import_module(f"ortcheck.variants.tools.{name.replace('-', '_')}")
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Tool))
    return next(tool for tool in classes if tool.__module__ == module.__name__)


def selected(model: Model, settings: Settings) -> list[type[Tool]]:
    """Return the tools that the user named, or else those that are worth trying on this model by default."""
    if settings.tool:
        return [named(name) for name in settings.tool if name != "none"]
    return [tool for tool in map(named, tool_names()) if tool.is_default(model, settings)]
