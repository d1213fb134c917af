"""Runs onnx-simplifier (onnxsim), which applies constant folding and onnxoptimizer's passes, as an offline tool."""

from ortcheck.runtime.trial import Outcome
from ortcheck.variants.tool import Tool

_SETUP = """\
import onnx, onnxsim
from onnxsim import onnxsim_cpp2py_export

# onnxsim registers its own passes during its first run, so run it once before listing them.
any_model = '<ir_version: 8, opset_import: ["": 17]> any (float[1] x) => (float[1] y) { y = Neg(x) }'
onnxsim.simplify(onnx.parser.parse_model(any_model))
steps = onnxsim_cpp2py_export._list_optimizers()
"""
# These two phases are not optimizer passes, and each is skipped with its own keyword argument.
_PHASES = {"shape_inference": "skip_shape_inference", "constant_folding": "skip_constant_folding"}


class Onnxsim(Tool):
    """The onnxsim simplifier. It does not report what each pass changed, so any pass may be the cause of a fault."""

    title = "onnxsim"
    setup = _SETUP
    install_hint = "pip install onnxsim"

    def script(self) -> str:
        keywords = "".join(f", {keyword}=True" for keyword in self._skipped_phases())
        saving = ", save_as_external_data=True" if self.needs_external_data else ""
        return (
            "import onnx, onnxsim\n"
            f"model, _ = onnxsim.simplify(source, skipped_optimizers={self._skipped_passes()!r}{keywords})\n"
            f"onnx.save(model, target{saving})\n"
        )

    def recipe(self) -> str:
        """Return the `onnxsim` command line that reproduces this variant's model; onnxsim is mostly run that way."""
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
