"""Puts an offline tool through the same steps as the optimization levels."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ortcheck.config.settings import Settings
from ortcheck.diagnose import support
from ortcheck.errors import OutOfTimeError, UncheckedError
from ortcheck.graph import shapes
from ortcheck.graph.load import load
from ortcheck.graph.model import Model
from ortcheck.graph.save import save
from ortcheck.isolate.investigate import Investigation
from ortcheck.repair import prove
from ortcheck.repair.mend import Mender
from ortcheck.repair.prove import Prover
from ortcheck.report import files
from ortcheck.results import Fix, Fusion, Origin, ToolRun
from ortcheck.runtime.trial import Failure, Sample
from ortcheck.variants import architecture, tools
from ortcheck.variants.interface import Choice
from ortcheck.variants.levels import levels
from ortcheck.variants.tools import Tool

_UNASKED_SECONDS = 15
_NAMES = {"fuse_embed_layer": "EmbedLayerNorm", "fuse_add_bias_skip_layer_norm": "BiasSkipLayerNorm"}


@dataclass(frozen=True)
class ToolCheck:
    name: str
    session: Investigation
    """What the levels showed of the same model."""
    settings: Settings

    @property
    def is_named(self) -> bool:
        return self.name in self.settings.tool

    def investigate(self) -> tuple[Tool, Investigation]:
        """Raises `UncheckedError` where the tool cannot run, or its result cannot."""
        found, runtime = self.session, self.session.bench.runtime
        shape = architecture.infer(runtime, found.model, found.samples)
        if self.settings.model_type:
            shape = replace(shape, model_type=self.settings.model_type)
        elif shape.model_type not in tools.steps_by_model_type(runtime, self.name):
            shape = replace(shape, model_type="bert")
        tools.check_model_type(runtime, self.name, shape.model_type)
        is_serious = self.is_named or self.settings.strict
        tool = Tool(runtime, self.name, shape, math.inf if self.is_named else _UNASKED_SECONDS)
        samples = [sample for sample in found.samples if self.is_named or sample.origin != Origin.EDGE]
        ours = Investigation(
            found.bench, [tool], found.model, samples, self.settings.strict, is_serious, progress=found.progress
        )
        try:
            result, failure = (
                tool.optimize(found.model, Choice()).result,
                tool.apply(found.model, samples, Choice()).failure,
            )
            if failure and isinstance(result, Model) and (lack := support.lack(failure)):
                raise UncheckedError(f"this runtime lacks {lack} for its result ({failure.summary}).")
            ours.run()
        except OutOfTimeError:
            if not ours.first_look:
                advice = f"give it longer with --tool {self.name}"
                raise UncheckedError(f"it did not finish in {_UNASKED_SECONDS} s; {advice}.") from None
            ours.give_up([] if ours.faults else ours.first_look)
        return replace(tool, budget=math.inf), ours

    def summary(self, tool: Tool, found: Investigation) -> ToolRun:
        """A line for each step."""
        guilty = {step: "warning" for fault in found.faults if fault.mismatch.is_edge for step in fault.culprits}
        guilty |= {step: "wrong" for fault in found.faults if not fault.mismatch.is_edge for step in fault.culprits}
        default = tool.optimize(found.model, Choice())
        product = (
            default if isinstance(default.result, Model) else tool.optimize(found.model, Choice(frozenset(guilty)))
        )
        sites = {**product.sites, **{step: default.sites.get(step, 1) for step in guilty}}
        if self.name == "onnxsim" and isinstance(product.result, Model):  # it does not tell what each pass did
            sites["other passes"] = max(len(found.model.proto.graph.node) - len(product.result.proto.graph.node), 0)
        sound = "right" if all(fault.can_switch_off for fault in found.faults) else "unknown"
        fusions = [
            Fusion(_title(step), step, count, guilty.get(step, sound if count else "not fired"))
            for step, count in sites.items()
        ]
        shape = tool.architecture
        told: dict[str, str | int] = (
            {}
            if self.name == "onnxsim"
            else {"model_type": shape.model_type, "num_heads": shape.heads, "hidden_size": shape.hidden_size}
        )
        return ToolRun(self.name, told, fusions, _retyped(found.model, product.result), self.is_named)

    def fix(self, tool: Tool, found: Investigation, unseen: list[Sample], folder: Path) -> Fix | None:
        """The tool's result without its guilty steps, fenced where an optimization level would break that in turn."""
        result, path = tool.optimize(found.model, found.cure).result, folder / files.fixed_by(self.name)
        if not isinstance(result, Model) or not found.samples:
            return None
        failing = dict.fromkeys(fault.mismatch.sample for fault in found.errors if fault.mismatch.sample)
        prover = Prover(found.bench, found.model, [*failing, *unseen], found.unconfirmed)
        save(result, path)
        proof, edits = prover.file(path, self.session.tolerated), []
        if proof.mismatches:
            edits = self._fence(path, prover)
            proof = prover.file(path, self.session.tolerated)
        if not proof.holds:
            files.discard_model(path)
            return None
        return Fix(
            tool=self.name,
            model=path.name,
            edits=[*(f"without {step}" for step in sorted(found.cure.without)), *map(str, found.cure.settings), *edits],
            new_samples=prover.accepts(unseen),
            fusions={"model": prove.fused(found.model, result)},
            proved_on=[found.bench.runtime.version],
            recipe=tool.recipe(found.model, found.cure),
        )

    def _fence(self, path: Path, prover: Prover) -> list[str]:
        bench = prover.bench
        model, samples = load(path, bench.runtime.folder), [s for s in prover.samples if prover.accepts([s])]
        found = Investigation(
            bench, levels(bench.runtime), model, samples, strict=True, start=self.session.tolerated
        ).run()
        mender = Mender(bench, found.optimizers, model, samples, samples, found.tolerated, found.unconfirmed)
        edits = mender.mend(found.errors) if found.errors else None
        if edits:
            save(mender.apply(edits), path)
        return [edit.describe(model) for edit in edits or ()]


def wanted(settings: Settings, model: Model) -> list[str]:
    if settings.tool:
        return [name for name in dict.fromkeys(settings.tool) if name != "none"]
    return (
        ["transformers"]
        if settings.model_type or (architecture.has_something_to_fuse(model) and not settings.session)
        else []
    )


def _title(step: str) -> str:
    if not step.startswith("fuse_") or "_into_" in step:
        return step
    return _NAMES.get(step) or step.removeprefix("fuse_").title().replace("_", "")


def _retyped(original: Model, result: Model | Failure) -> dict[str, str]:
    """The inputs whose type the tool changed, with the new one."""
    old, new = original.index.inputs, result.index.inputs if isinstance(result, Model) else {}
    changed = (
        name
        for name in new
        if name in old and new[name].type.tensor_type.elem_type != old[name].type.tensor_type.elem_type
    )
    return {name: str(shapes.dtype(new[name].type)) for name in changed}
