"""Runs onnxslim, which applies constant folding, clean-up stages and fusion patterns, as an offline tool."""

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
_ALL_PATTERNS = "graph_fusion"  # the stage that applies all fusion patterns


class Onnxslim(Tool):
    """The onnxslim optimizer. It does not report what each step changed, so any step may be the cause of a fault."""

    title = "onnxslim"
    setup = _SETUP
    install_hint = 'install ortcheck with its extra, as in pip install ".[onnxslim]"'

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
        """Return the names of onnxslim's stages, followed by the names of its fusion patterns.

        onnxslim runs all of them in a loop, so they have no single order. Listing the patterns last attributes a fault
        to a pattern rather than to a stage that only enables the pattern.
        """
        offered = self.offered_steps(self.runtime)
        return [*offered["stages"], *offered["patterns"]]

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        steps = self.steps()
        # Skipping the whole fusion stage would hide which pattern is faulty, so that is tried only as a last resort.
        specific_steps = [step for step in steps if step != _ALL_PATTERNS]
        return [specific_steps, steps]
