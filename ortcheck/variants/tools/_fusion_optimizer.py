"""Holds the code shared by `onnxruntime.transformers.optimizer` and its 2021 standalone copy, `onnxruntime-tools`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from ortcheck.config.settings import Settings
from ortcheck.errors import UsageError, suggest
from ortcheck.graph.model import Model
from ortcheck.runtime.runner import Runtime
from ortcheck.runtime.trial import Outcome, Sample
from ortcheck.variants.tool import Tool
from ortcheck.variants.tools._architecture import Architecture, infer_architecture

# The steps whose display name cannot be derived from their method name.
_TITLES = {"fuse_embed_layer": "EmbedLayerNorm", "fuse_add_bias_skip_layer_norm": "BiasSkipLayerNorm"}


def setup_code(module: str, table: str) -> str:
    """Return the `Tool.setup` code for the transformer optimizer in `module`, whose dict of model types is `table`.

    The steps differ by model type, so the code sets `steps` to a dict from model type to step names.
    `runtime/fusion_worker.py` finds the steps.
    """
    return f"from {module} import {table} as table\nimport fusion_worker\nsteps = fusion_worker.steps_by_type(table)"


@dataclass(frozen=True)
class FusionOptimizer(Tool):
    """The base class for both versions of ONNX Runtime's transformer optimizer.

    The optimizer has a class for each model type, and its steps are methods of that class. Not every step has a flag in
    the fusion options, so a step is skipped by replacing its method with a no-op.
    """

    architecture: Architecture = field(default_factory=Architecture)

    import_line: ClassVar[str]
    options_class: ClassVar[str]
    table: ClassVar[str]
    """The name of the optimizer's dict that maps each model type to its class."""

    @classmethod
    def check_settings(cls, runtime: Runtime, settings: Settings) -> None:
        if settings.model_type:
            known = cls.offered_steps(runtime)
            if settings.model_type not in known:
                hint = suggest(settings.model_type, known)
                raise UsageError(f"--model-type: {cls.name()} has no model type {settings.model_type!r}; {hint}")

    @classmethod
    def for_model(cls, runtime: Runtime, model: Model, samples: Sequence[Sample], settings: Settings) -> Self:
        architecture = infer_architecture(runtime, model, samples)
        model_type = settings.model_type or architecture.model_type
        if model_type not in cls.offered_steps(runtime):
            model_type = Architecture().model_type
        return cls(runtime, model, architecture=replace(architecture, model_type=model_type))

    def script(self) -> str:
        model_type = repr(self.architecture.model_type)
        lines = [self.import_line, f"options = {self.options_class}({model_type})"]
        lines += [f"options.{setting.key}({setting.value})" for setting in self.settings()]
        for step in sorted(self.skipped):
            if step.startswith("remove_"):  # these steps are methods of a utility class, not of the model's class
                owner = "__import__('fusion_utils').FusionUtils"
            else:
                owner = f"{self.table}[{model_type}][0]"
            lines.append(f"{owner}.{step} = lambda *args, **kwargs: None")
        sizes = f"{self.architecture.heads}, {self.architecture.hidden_size}"
        saving = ", use_external_data_format=True" if self.needs_external_data else ""
        lines.append(f"model = optimize_model(source, {model_type}, {sizes}, options, opt_level=0)")
        lines.append(f"model.save_model_to_file(target{saving})")
        return "\n".join(lines) + "\n"

    def site_counter(self) -> str:
        return f"sites = fusion_worker.count_sites(table, {self.architecture.model_type!r})"

    def steps(self) -> list[str]:
        return list(self.offered_steps(self.runtime)[self.architecture.model_type])

    def steps_that_created(self, outcome: Outcome, tensor: str) -> list[str]:
        """Return the applied fusions whose name matches the operator of the node that computes `tensor`.

        This works because a fusion is named after the operator that it creates.
        """
        if outcome.graph is None or tensor not in outcome.graph.index.producer:
            return []
        operator = outcome.graph.index.nodes[outcome.graph.index.producer[tensor]].op_type
        return [step for step in outcome.fired if operator.startswith(self.title_of(step))]

    def arguments(self) -> dict[str, str | int]:
        return {
            "model_type": self.architecture.model_type,
            "num_heads": self.architecture.heads,
            "hidden_size": self.architecture.hidden_size,
        }

    def title_of(self, step: str) -> str:
        """Return a step's display name, such as `SkipLayerNorm` for `fuse_skip_layer_norm`.

        Clean-up steps keep their method names.
        """
        if not step.startswith("fuse_") or "_into_" in step:
            return step
        return _TITLES.get(step) or step.removeprefix("fuse_").title().replace("_", "")
