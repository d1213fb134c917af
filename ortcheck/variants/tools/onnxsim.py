"""onnx-simplifier: constant folding and the passes of onnxoptimizer."""

from ortcheck.runtime.trial import Outcome
from ortcheck.variants.tool import Tool

_SETUP = """\
import onnx, onnxsim
from onnxsim import onnxsim_cpp2py_export

# It registers its own passes only in its first run.
any_model = '<ir_version: 8, opset_import: ["": 17]> any (float[1] x) => (float[1] y) { y = Neg(x) }'
onnxsim.simplify(onnx.parser.parse_model(any_model))
steps = onnxsim_cpp2py_export._list_optimizers()
"""
# These are no passes, and each has a keyword of its own.
_PHASES = {"shape_inference": "skip_shape_inference", "constant_folding": "skip_constant_folding"}


class Onnxsim(Tool):
    """It does not tell what each pass did, so all are suspects."""

    title = "onnxsim"
    setup = _SETUP
    remedy = "pip install onnxsim"

    def script(self) -> str:
        keywords = "".join(f", {keyword}=True" for keyword in self._skipped_phases())
        saving = ", save_as_external_data=True" if self.needs_external_data else ""
        return (
            "import onnx, onnxsim\n"
            f"model, _ = onnxsim.simplify(source, skipped_optimizers={self._skipped_passes()!r}{keywords})\n"
            f"onnx.save(model, target{saving})\n"
        )

    def recipe(self) -> str:
        """Its users know it as a command."""
        words = ["onnxsim model.onnx optimized.onnx"]
        words += [f"--{keyword.replace('_', '-')}" for keyword in self._skipped_phases()]
        if passes := self._skipped_passes():
            words += ["--skip-optimization", *passes]
        return " ".join(words) + "\n"

    def suspects(self, outcome: Outcome) -> list[list[str]]:
        passes = self.steps()
        return [passes, [*_PHASES, *passes]]

    def _skipped_phases(self) -> list[str]:
        return [keyword for phase, keyword in _PHASES.items() if phase in self.skipped]

    def _skipped_passes(self) -> list[str]:
        return sorted(self.skipped.difference(_PHASES))
