"""onnxslim: constant folding, clean-up stages and fusion patterns."""

from ortcheck.runtime.trial import Outcome
from ortcheck.variants.tool import Tool

_SETUP = """\
import onnxslim
try:  # these lists are not public
    from onnxslim.core.optimization import OptimizationSettings
    from onnxslim.core.pattern.registry import DEFAULT_FUSION_PATTERNS
    steps = {"stages": list(OptimizationSettings.keys()), "patterns": list(DEFAULT_FUSION_PATTERNS)}
except (ImportError, AttributeError):
    steps = {"stages": [], "patterns": []}
"""
_KEYWORDS = {"stages": "skip_optimizations", "patterns": "skip_fusion_patterns"}
_ALL_PATTERNS = "graph_fusion"  # the stage


class Onnxslim(Tool):
    """It does not tell what each step did, so all are suspects."""

    title = "onnxslim"
    setup = _SETUP
    remedy = 'install ortcheck with its extra, as in pip install ".[onnxslim]"'

    def script(self) -> str:
        arguments = ["onnx.load(source)"]
        for kind, names in self.offered_steps(self.runtime).items():
            if skipped := sorted(self.skipped.intersection(names)):
                arguments.append(f"{_KEYWORDS[kind]}={skipped!r}")
        saving = ", save_as_external_data=True" if self.needs_external_data else ""
        return (
            f"import onnx, onnxslim\nmodel = onnxslim.slim({', '.join(arguments)})\nonnx.save(model, target{saving})\n"
        )

    def steps(self) -> list[str]:
        """It repeats them all in turn. The patterns come last here, so one is blamed before a stage that enables it."""
        offered = self.offered_steps(self.runtime)
        return [*offered["stages"], *offered["patterns"]]

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        steps = self.steps()
        return [[step for step in steps if step != _ALL_PATTERNS], steps]
