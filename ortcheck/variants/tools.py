"""Offline optimizers, which write a new model: ONNX Runtime's transformer optimizer, its 2021 copy, and onnxsim."""

import math
import shutil
import sys
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ortcheck.errors import OutOfTimeError, UncheckedError, UsageError, suggest
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.graph.save import ONE_FILE
from ortcheck.results import Kind
from ortcheck.runtime.pool import Pool
from ortcheck.runtime.runner import Runtime, failure_of
from ortcheck.runtime.trial import Failure, Outcome, Sample
from ortcheck.variants import recipes
from ortcheck.variants.interface import Choice, Setting
from ortcheck.variants.recipes import Architecture


@dataclass(frozen=True)
class Product:
    """What a tool made of a model."""

    result: Model | Failure
    sites: dict[str, int]
    """For each step that ran, at how many places it changed the graph."""
    seconds: float = 0


def start(runtime: Runtime, name: str) -> Pool:
    """The transformer optimizer is part of the runtime under test. The others are ortcheck's own."""
    return runtime.tool_pool(runtime.python if name == "transformers" else sys.executable, name)


def steps_by_model_type(runtime: Runtime, name: str) -> dict[str, list[str]]:
    greeting = start(runtime, name).greeting
    if "steps" in greeting:
        return dict(greeting["steps"])
    module, reason = greeting.get("module") or "", " ".join(greeting["message"].split())[:200]
    if name != "transformers":
        remedy = 'install ortcheck with its extra, as in pip install ".[onnxruntime-tools]"'
        raise UncheckedError(
            f"{name} cannot start ({reason}); {'pip install onnxsim' if name == 'onnxsim' else remedy}."
        )
    if module.startswith("onnxruntime"):
        raise UncheckedError(
            f"onnxruntime {runtime.version} has no transformer optimizer; try --tool onnxruntime-tools."
        )
    needed = " ".join(dict.fromkeys(["onnx", "sympy", "packaging", *filter(None, [module.partition(".")[0]])]))
    raise UncheckedError(
        f"the transformer optimizer cannot start ({reason}); pip install {needed} beside that runtime."
    )


def check_model_type(runtime: Runtime, name: str, model_type: str) -> None:
    known = steps_by_model_type(runtime, name)
    if name != "onnxsim" and model_type not in known:
        raise UsageError(f"--model-type: {name} knows no {model_type!r}; {suggest(model_type, known)}")


@dataclass(frozen=True, eq=False)
class Tool:
    runtime: Runtime
    stage: str
    architecture: Architecture
    budget: float = math.inf
    """Seconds for all its runs together. After them, `OutOfTimeError` is raised."""
    level = "disable"
    patience = 30
    _products: dict[object, Product] = field(default_factory=dict)
    _outcomes: dict[object, Outcome] = field(default_factory=dict)

    def optimize(self, model: Model, choice: Choice, timeout: float | None = None) -> Product:
        known = self._products.get((model.path, choice))
        if known is None or self._may_end_now(known.result, timeout):
            left = self.budget - sum(product.seconds for product in self._products.values())
            start = time.monotonic()
            product = self._optimize(model, choice, max(min(timeout or self.runtime.timeout, left), 0.001))
            product = replace(product, seconds=time.monotonic() - start)
            if product.seconds >= left and isinstance(product.result, Failure):
                raise OutOfTimeError
            self._products[model.path, choice] = product
        return self._products[model.path, choice]

    def apply(self, model: Model, samples: Sequence[Sample], choice: Choice, timeout: float | None = None) -> Outcome:
        key = (model.path, tuple(samples), choice)
        known = self._outcomes.get(key)
        if known is None or known.without_hangs_under(timeout or self.runtime.timeout) is not known:
            product = self.optimize(model, choice, timeout)
            if isinstance(product.result, Failure):
                outcome = Outcome(product.result)
            else:
                outcome = self.runtime.run(product.result, samples, save=True, timeout=timeout)
            fired = tuple(step for step, sites in product.sites.items() if sites)
            self._outcomes[key] = replace(outcome, steps=tuple(product.sites), fired=fired)
        return self._outcomes[key]

    def _may_end_now(self, result: Model | Failure, timeout: float | None) -> bool:
        return isinstance(result, Failure) and result.may_end_within(timeout or self.runtime.timeout)

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        known = steps_by_model_type(self.runtime, self.stage)
        if self.stage == "onnxsim":
            return [known[""], [*recipes.ONNXSIM_STAGES, *known[""]]]
        everything = dict.fromkeys([*outcome.steps, *known[self.architecture.model_type]])
        return [list(steps) for steps in (outcome.fired, everything) if steps]

    def settings(self, model: Model) -> list[Setting]:
        return [recipes.RAW_MASK] if self.stage == "transformers" and "Softmax" in model.operators else []

    def recipe(self, model: Model, choice: Choice) -> str:
        return recipes.for_user(self.stage, self.architecture, choice, is_huge=_is_huge(model))

    def _optimize(self, model: Model, choice: Choice, timeout: float) -> Product:
        scratch = self.runtime.folder / uuid.uuid4().hex
        target = scratch / "optimized.onnx"
        scratch.mkdir()
        request = {
            "model": str(model.path),
            "model_type": self.architecture.model_type,
            "code": recipes.code(self.stage, self.architecture, choice, is_huge=_is_huge(model)),
            "target": str(target),
            "scratch": str(scratch),
            "timeout": timeout,
        }
        try:
            event = start(self.runtime, self.stage).ask(request)[0]
            if "failure" in event:
                failure = failure_of(event, Kind.CRASH)
                raised = f"{self.stage} raised {event['exception']}: " if "exception" in event else ""
                return Product(replace(failure, message=raised + failure.message), event.get("sites", {}))
            return Product(load(target, self.runtime.folder, is_new=False), event["sites"])
        except UsageError:
            return Product(Failure(Kind.LOAD_ERROR, f"{self.stage} wrote a file that is no model"), {})
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _is_huge(model: Model) -> bool:
    return model.weight_bytes >= ONE_FILE
