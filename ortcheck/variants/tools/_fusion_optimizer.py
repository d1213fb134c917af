"""What ONNX Runtime's transformer optimizer shares with its standalone copy of 2021."""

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

_TITLES = {"fuse_embed_layer": "EmbedLayerNorm", "fuse_add_bias_skip_layer_norm": "BiasSkipLayerNorm"}


def setup_code(module: str, table: str) -> str:
    """Its steps differ by model type, so `steps` is a dict. `runtime/fusion_worker.py` finds them."""
    return f"from {module} import {table} as table\nimport fusion_worker\nsteps = fusion_worker.steps_by_type(table)"


@dataclass(frozen=True)
class FusionOptimizer(Tool):
    """Its steps are methods of a class for each model type. Not all have a flag, so they are patched out."""

    architecture: Architecture = field(default_factory=Architecture)

    import_line: ClassVar[str]
    options_class: ClassVar[str]
    table: ClassVar[str]
    """The name of its dict from model types to classes."""

    @classmethod
    def check_settings(cls, runtime: Runtime, settings: Settings) -> None:
        if settings.model_type:
            known = cls.offered_steps(runtime)
            if settings.model_type not in known:
                hint = suggest(settings.model_type, known)
                raise UsageError(f"--model-type: {cls.name()} knows no {settings.model_type!r}; {hint}")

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
            is_utility = step.startswith("remove_")
            owner = "__import__('fusion_utils').FusionUtils" if is_utility else f"{self.table}[{model_type}][0]"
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

    def makers(self, outcome: Outcome, tensor: str) -> list[str]:
        """A step is named after the operator that it makes."""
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
        """`fuse_skip_layer_norm` is SkipLayerNorm. Clean-up steps keep their names."""
        if not step.startswith("fuse_") or "_into_" in step:
            return step
        return _TITLES.get(step) or step.removeprefix("fuse_").title().replace("_", "")
