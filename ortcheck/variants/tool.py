"""Defines `Tool`, the base class of the offline tools, such as onnxsim, that rewrite a model before deployment.

A tool writes a new model, which is then run with optimization disabled. A "step" of a tool is a pass or fusion that can
be skipped. To add a tool, put a file with one subclass of `Tool` in `tools/`, and name the file after the `--tool`
value, with `_` for `-`. No registration is needed. `tools/onnxsim.py` is a short example.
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
    """The result of running an offline tool once: the model that it wrote, or its failure."""

    result: Model | Failure
    sites: dict[str, int] = field(default_factory=dict)
    """The number of places that each step changed in the graph. Empty if the tool's changes are not counted."""


@dataclass(frozen=True)
class Tool(Variant):
    """A variant that applies an offline tool to the model, and runs the model that the tool writes.

    A subclass must define `title`, `setup` and `script`. The other public methods have defaults that it may override.
    """

    skipped: frozenset[str] = frozenset()
    """The steps that `script` must leave out."""
    applied: frozenset[Setting] = frozenset()
    """The settings that `script` must apply."""
    only_warns: bool = False
    """Whether the tool's faults are mere warnings, because the user did not ask for it."""
    _conversions: dict[object, ToolResult] = field(default_factory=dict, compare=False)

    title: ClassVar[str]
    """The tool's name in reports."""
    setup: ClassVar[str]
    """Python code that the tool's process runs once, to import the tool and set `steps` to its step names, in order."""
    install_hint: ClassVar[str] = "install it in the same environment as ortcheck"
    """The advice that the user is given if `setup` fails."""
    lowers_precision: ClassVar[bool] = False
    """Whether the tool converts to a lower precision. That changes every tensor, so `checks/float16` checks it."""
    max_reductions = 30  # far fewer than for a session, because the tool must run again on each smaller model

    @abstractmethod
    def script(self) -> str:
        """Return Python code that applies the tool to the file `source` and writes the file `target`.

        ortcheck runs this code, and reports show the same code to the user.
        """

    def recipe(self) -> str:
        """Return the code or command that a user runs to turn `model.onnx` into the model that this variant tested."""
        return 'source, target = "model.onnx", "optimized.onnx"\n' + self.script()

    def site_counter(self) -> str | None:
        """Return Python code that counts how many places each step changes, or None if the tool has no such counter.

        The code runs before `script`. It sets `sites` to a dict from step name to count, which fills as the tool runs.
        """
        return None

    def arguments(self) -> dict[str, str | int]:
        """Return the model-specific arguments that the tool is given, such as the number of heads, for the report."""
        return {}

    def title_of(self, step: str) -> str:
        """Return the name under which reports show the tool's pass `step`."""
        return step

    def steps(self) -> list[str]:
        """Return the names of all the tool's passes that can be skipped, in running order."""
        return list(self.offered_steps(self.runtime))

    @classmethod
    def name(cls) -> str:
        """Return the tool's name as the `--tool` option takes it."""
        return cls.__module__.rpartition(".")[2].replace("_", "-")

    @classmethod
    def is_default(cls, model: Model, settings: Settings) -> bool:
        """Return True if this tool should be tried on `model` when the user gives no `--tool` option."""
        return False

    @classmethod
    def check_settings(cls, runtime: Runtime, settings: Settings) -> None:
        """Raise `UsageError` if one of the user's options for this tool is invalid. This is called before the check."""

    @classmethod
    def for_model(cls, runtime: Runtime, model: Model, samples: Sequence[Sample], settings: Settings) -> Self:
        """Build this tool's variant for `model`, with the arguments that a user would give the tool for that model.

        Raises `UncheckedError` if the tool cannot start.
        """
        cls.offered_steps(runtime)
        return cls(runtime, model)

    @classmethod
    def interpreter(cls, runtime: Runtime) -> str:
        """Return the path of the Python interpreter that runs the tool, which by default is ortcheck's own."""
        return sys.executable

    @classmethod
    def why_not_started(cls, runtime: Runtime, reason: str, missing_module: str) -> str:
        """Return the message that tells the user why the tool's `setup` code failed, and what to do.

        `reason` is the error's text. `missing_module` names the module that could not be imported, or is empty.
        """
        return f"{cls.name()} cannot start ({reason}); {cls.install_hint}."

    # The methods below are shared by all tools. Subclasses rarely need to override them.

    @classmethod
    def start(cls, runtime: Runtime) -> Pool:
        """Start the tool's worker process unless it is already running, and return its pool without waiting for it."""
        return runtime.tool_pool(cls.interpreter(runtime), cls.setup)

    @classmethod
    def offered_steps(cls, runtime: Runtime) -> Any:
        """Return the value that the tool's `setup` code assigned to `steps`, usually a list of pass names.

        Raises `UncheckedError` if `setup` failed or did not assign `steps`.
        """
        greeting = cls.start(runtime).greeting
        if "steps" not in greeting:
            reason = " ".join(greeting["message"].split())[:200]
            raise UncheckedError(cls.why_not_started(runtime, reason, greeting.get("module") or ""))
        if greeting["steps"] is None:
            raise UncheckedError(f"the `setup` of {cls.name()} does not assign `steps`; correct the tool's file.")
        return greeting["steps"]

    @property
    def stage(self) -> Stage:
        return Stage(self.name())

    @property
    def is_worth_a_long_search(self) -> bool:
        return not self.only_warns

    @property
    def needs_external_data(self) -> bool:
        """Whether the model is so large that `script` must save its weights as external data."""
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
        """Run the tool on the model and return the result, or return the cached result of an earlier run.

        A cached timeout is not reused if this call allows more time.
        """
        key = (self.model.path, self.skipped, self.applied)
        limit = timeout or self.runtime.timeout
        known = self._conversions.get(key)
        if known:
            timed_out_sooner = isinstance(known.result, Failure) and known.result.may_end_within(limit)
            if not timed_out_sooner:
                return known
        start = time.monotonic()
        conversion = self._run_script(limit)
        ending = "failed" if isinstance(conversion.result, Failure) else "wrote a model"
        logger.debug("%s %s in %.2f s", self, ending, time.monotonic() - start)
        self._conversions[key] = conversion
        return conversion

    def _run_script(self, timeout: float) -> ToolResult:
        """Run `script` in the tool's worker process, and return the model that it wrote or the failure."""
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
            return ToolResult(Failure(Kind.LOAD_ERROR, f"{self.name()} wrote a file that is not an ONNX model"))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _failure(self, event: Mapping[str, Any]) -> Failure:
        """Convert a failure event from the tool's worker process to a `Failure`, naming the exception, if any."""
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
    """Import and return the `Tool` subclass for the `--tool` value `name`."""
    module = importlib.import_module(f"ortcheck.variants.tools.{name.replace('-', '_')}")
    classes = (value for value in vars(module).values() if isinstance(value, type) and issubclass(value, Tool))
    return next(tool for tool in classes if tool.__module__ == module.__name__)


def selected(model: Model, settings: Settings) -> list[type[Tool]]:
    """Return the tools that the user named, or else those that are worth trying on this model by default."""
    if settings.tool:
        return [named(name) for name in settings.tool if name != "none"]
    return [tool for tool in map(named, tool_names()) if tool.is_default(model, settings)]
