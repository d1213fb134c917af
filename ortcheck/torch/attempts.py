"""Lists the export strategies in the order in which they are tried, and exports a module with one of them.

A strategy is one of PyTorch's two ONNX exporters (TorchScript or dynamo) plus a set of workarounds.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import torch

from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.torch import lost_constants, portable, replay, source_location
from ortcheck.torch.call import Axes, Call, Flat
from ortcheck.torch.samples import TorchSample
from ortcheck.torch.workarounds import TorchPatches, Workaround


@dataclass(frozen=True)
class Strategy:
    """One of PyTorch's two exporters, and the workarounds to apply while it traces."""

    dynamo: bool
    workarounds: frozenset[Workaround] = frozenset()

    def limited_to(self, needed: set[Workaround]) -> "Strategy":
        """Return this strategy without the workarounds that are not in `needed`, which do not affect the model."""
        return Strategy(self.dynamo, self.workarounds & needed)

    def __str__(self) -> str:
        exporter = "the dynamo exporter" if self.dynamo else "the TorchScript exporter"
        if not self.workarounds:
            return exporter
        descriptions = [workaround.value for workaround in Workaround if workaround in self.workarounds]
        return f"{exporter}, with {' and '.join(descriptions)}"


# The TorchScript exporter comes first because it is much faster, and keeps an LSTM's sequence length dynamic.
# Workarounds are on from the start, because they change nothing in a model that does not need them. The exception is
# tracing `script_if_tracing` helpers: their branches may depend on the data, and a trace records only one branch.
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
    """The result of exporting with one strategy, before the file is compared with PyTorch."""

    needed: set[Workaround]
    """The workarounds that the attempt found to affect this model."""
    failure: str | None = None
    """The reason why the export failed. None if a file was written."""
    notes: list[str] = field(default_factory=list)
    """Notes for the report about edits that were made to the exported file."""


@dataclass(frozen=True)
class Exporter:
    """An exporter for one module and its example call, which can be run with any strategy."""

    call: Call
    samples: list[TorchSample]
    axes: Axes
    opset: int
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """The user's extra keyword arguments for `torch.onnx.export`."""

    def attempt(self, strategy: Strategy, path: Path) -> ExportAttempt:
        """Export the module to `path` with `strategy`, and return the result, which holds the reason if it failed.

        Call this only in a child process, because it changes the module and PyTorch's global state.
        """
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
                    # Turning the optimizer off would not help, so that strategy is not marked as worth trying.
                    return ExportAttempt(patches.needed - {Workaround.NO_OPTIMIZER}, failure)
                notes = portable.adapt(proto)
                raw.write_bytes(proto.SerializeToString())
                save(load(raw, Path(folder)), path)  # merges a large model's many data files into one
        except lost_constants.LostConstantError as error:
            return ExportAttempt(patches.needed, str(error))
        except Exception as error:
            return ExportAttempt(patches.needed, source_location.describe(error, self.call.module))
        return ExportAttempt(patches.needed, notes=notes)

    def _export_by_torchscript(self, patches: TorchPatches, path: Path) -> None:
        patches.register_translations()
        self._call_torch(patches, self.samples[0], f=path, dynamo=False, dynamic_axes=self.axes)

    def _export_by_dynamo(self, patches: TorchPatches, path: Path) -> None:
        sample = self._sample_for_dynamo()
        shapes = {"tensors": tuple(self.axes.get(name) for name in sample.inputs)} if self.axes else None
        program = self._call_torch(patches, sample, dynamo=True, dynamic_shapes=shapes, optimize=False)
        patches.needed.add(Workaround.NO_OPTIMIZER)  # any later failure may be caused by the exporter's optimizer
        if Workaround.NO_OPTIMIZER not in patches.enabled:
            lost_constants.optimize(program)
        as_inputs = self.keywords.get("keep_initializers_as_inputs", False)
        program.save(path, keep_initializers_as_inputs=as_inputs, external_data=True)

    def _call_torch(self, patches: TorchPatches, sample: TorchSample, **options: Any) -> Any:
        """Call `torch.onnx.export` on the inputs of `sample` with `patches` applied, and return its result."""
        module = self.call.module.eval()
        if Workaround.REAL_ARITHMETIC in patches.enabled:
            module = replay.replayed(module)
        if not isinstance(module, torch.jit.ScriptModule):
            module = Flat(replace(self.call, module=module), patches).eval()

        # With gradients enabled, attention layers avoid their fused fast paths, which neither exporter supports.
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
        """Return the first sample in which no dynamic axis has size 1, or the example if there is no such sample.

        The dynamo exporter treats an axis of size 1 as a constant.
        """
        for sample in self.samples:
            if 1 not in sample.sizes.values():
                return sample
        return self.samples[0]

    def _ignored_request(self, proto: onnx.ModelProto) -> str | None:
        """Return a message if the exported model lacks the opset, a dynamic axis or every input, or else None.

        The dynamo exporter falls back to another opset or to a fixed size without raising an error.
        """
        if self.samples[0].inputs.keys().isdisjoint(value.name for value in proto.graph.input):
            return "it turned every output into a constant"
        opset = next((entry.version for entry in proto.opset_import if not entry.domain), self.opset)
        if opset != self.opset:
            return f"it wrote opset {opset} instead of {self.opset}"
        for value in proto.graph.input:
            for axis, label in self.axes.get(value.name, {}).items():
                if size := value.type.tensor_type.shape.dim[axis].dim_value:
                    return f"it gave the dynamic axis {label!r} of {value.name!r} the constant size {size}"
        return None
