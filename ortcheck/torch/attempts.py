"""The strategies of exporting, in the order in which they are tried, and one attempt with a strategy."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.torch import culprit, lost_constants, portable, replay
from ortcheck.torch.call import Axes, Call, Flat
from ortcheck.torch.reference import TorchSample
from ortcheck.torch.workarounds import TorchPatches, Workaround


@dataclass(frozen=True)
class Strategy:
    """One of PyTorch's two exporters, and the workarounds to apply while it traces."""

    dynamo: bool
    workarounds: frozenset[Workaround] = frozenset()

    def limited_to(self, needed: set[Workaround]) -> "Strategy":
        """What this strategy amounts to on a model that has a use for only these workarounds."""
        return Strategy(self.dynamo, self.workarounds & needed)

    def __str__(self) -> str:
        exporter = "the dynamo exporter" if self.dynamo else "the TorchScript exporter"
        if not self.workarounds:
            return exporter
        descriptions = [workaround.value for workaround in Workaround if workaround in self.workarounds]
        return f"{exporter}, with {' and '.join(descriptions)}"


# TorchScript leads because it takes a fraction of the time, and keeps an LSTM's length dynamic. A workaround changes
# nothing in a model that has no use for it. A helper stays scripted if it can, as its branches may depend on the data.
STRATEGIES = (
    Strategy(False, frozenset({Workaround.FOLD, Workaround.REAL_ARITHMETIC})),
    Strategy(False, frozenset({Workaround.FOLD, Workaround.REAL_ARITHMETIC, Workaround.TRACE_HELPERS})),
    Strategy(False, frozenset({Workaround.FOLD})),
    Strategy(True, frozenset({Workaround.REAL_ARITHMETIC})),
    Strategy(True, frozenset({Workaround.REAL_ARITHMETIC, Workaround.NO_OPTIMIZER})),
    Strategy(True),
    Strategy(True, frozenset({Workaround.NO_OPTIMIZER})),
)


@dataclass(frozen=True)
class ExportAttempt:
    """What came of exporting with one strategy, before the file is checked."""

    needed: set[Workaround]
    """The workarounds that the model turned out to have a use for."""
    failure: str | None = None
    """Why there is no file."""
    notes: list[str] = field(default_factory=list)
    """What the user should know of the file."""


@dataclass(frozen=True)
class Exporter:
    """Exports one call of a module, with any strategy."""

    call: Call
    samples: list[TorchSample]
    axes: Axes
    opset: int
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """The user's further ones for `torch.onnx.export`."""

    def attempt(self, strategy: Strategy, path: Path) -> ExportAttempt:
        """Write the model to `path`. This changes the module and torch, so it belongs in a child process."""
        patches = TorchPatches(strategy.workarounds)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                raw = Path(folder) / "raw.onnx"
                if strategy.dynamo:
                    self._export_by_dynamo(patches, raw)
                else:
                    self._export_by_torchscript(patches, raw)
                proto = onnx.load(raw, load_external_data=False)
                if failure := self._ignored_request(proto):
                    return ExportAttempt(patches.needed - {Workaround.NO_OPTIMIZER}, failure)
                notes = portable.adapt(proto)
                raw.write_bytes(proto.SerializeToString())
                save(load(raw, Path(folder)), path)  # gathers the many files of a large model into two
        except lost_constants.LostConstantError as error:
            return ExportAttempt(patches.needed, str(error))
        except Exception as error:
            return ExportAttempt(patches.needed, culprit.describe(error, self.call.module))
        return ExportAttempt(patches.needed, notes=notes)

    def _export_by_torchscript(self, patches: TorchPatches, path: Path) -> None:
        patches.register_translations()
        self._call_torch(patches, self.samples[0], f=path, dynamo=False, dynamic_axes=self.axes)

    def _export_by_dynamo(self, patches: TorchPatches, path: Path) -> None:
        sample = self._sample_for_dynamo()
        shapes = {"tensors": tuple(self.axes.get(name) for name in sample.inputs)} if self.axes else None
        program = self._call_torch(patches, sample, dynamo=True, dynamic_shapes=shapes, optimize=False)
        patches.needed.add(Workaround.NO_OPTIMIZER)  # whatever goes wrong from here on may be the optimizer's doing
        if Workaround.NO_OPTIMIZER not in patches.enabled:
            lost_constants.optimize(program)
        as_inputs = self.keywords.get("keep_initializers_as_inputs", False)
        program.save(path, keep_initializers_as_inputs=as_inputs, external_data=True)

    def _call_torch(self, patches: TorchPatches, sample: TorchSample, **options: Any) -> Any:
        module = self.call.module.eval()
        if Workaround.REAL_ARITHMETIC in patches.enabled:
            module = replay.replayed(module)
        if not isinstance(module, torch.jit.ScriptModule):
            module = Flat(replace(self.call, module=module), patches).eval()

        # With gradients on, attention layers keep off their fused paths, which no exporter knows.
        with torch.enable_grad():
            return torch.onnx.export(
                module,
                tuple(sample.inputs.values()),
                input_names=list(sample.inputs),
                output_names=list(sample.outputs),
                opset_version=self.opset,
                **self.keywords,
                **options,
            )

    def _sample_for_dynamo(self) -> TorchSample:
        """That exporter takes an axis of size 1 for a constant."""
        for sample in self.samples:
            if 1 not in sample.sizes.values():
                return sample
        return self.samples[0]

    def _ignored_request(self, proto: onnx.ModelProto) -> str | None:
        """How the file departs from the opset or the axes that were asked for. Dynamo falls back in silence."""
        opset = next((entry.version for entry in proto.opset_import if not entry.domain), self.opset)
        if opset != self.opset:
            return f"it wrote opset {opset} instead of {self.opset}"
        for value in proto.graph.input:
            for axis, label in self.axes.get(value.name, {}).items():
                if size := value.type.tensor_type.shape.dim[axis].dim_value:
                    return f"it fixed axis {label!r} of {value.name!r} at {size}"
        return None
