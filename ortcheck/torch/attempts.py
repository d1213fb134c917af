"""The ways to export, in the order in which they are tried."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch

from ortcheck.graph.load import load
from ortcheck.graph.save import save
from ortcheck.torch import culprit, portable
from ortcheck.torch.call import Axes, Call, Flat
from ortcheck.torch.reference import Sample
from ortcheck.torch.remedies import Remedy, Treatment


@dataclass(frozen=True)
class Way:
    dynamo: bool
    remedies: frozenset[Remedy]

    def narrowed(self, relevant: set[Remedy]) -> "Way":
        return Way(self.dynamo, self.remedies & relevant)

    def __str__(self) -> str:
        exporter = "the dynamo exporter" if self.dynamo else "the TorchScript exporter"
        remedies = " and ".join(remedy.value for remedy in Remedy if remedy in self.remedies)
        return f"{exporter}, with {remedies}" if remedies else exporter


# TorchScript leads because it takes a fraction of the time, and keeps an LSTM's length dynamic. Real arithmetic changes
# nothing in a model that has no use for it. A helper stays scripted if it can, as its branches may depend on the data.
WAYS = (
    Way(False, frozenset({Remedy.REAL})),
    Way(False, frozenset({Remedy.REAL, Remedy.UNSCRIPTED})),
    Way(False, frozenset()),
    Way(True, frozenset({Remedy.REAL})),
    Way(True, frozenset()),
)


@dataclass(frozen=True)
class Outcome:
    relevant: set[Remedy]
    failure: str | None
    notes: list[str]


@dataclass(frozen=True)
class Job:
    call: Call
    samples: list[Sample]
    axes: Axes
    opset: int

    def attempt(self, way: Way, path: Path) -> Outcome:
        """Write the model to `path`. This changes the module and torch, so it belongs in a child process."""
        treatment = Treatment(way.remedies)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                raw = Path(folder) / "raw.onnx"
                self._export(way, treatment, raw)
                proto = onnx.load(raw, load_external_data=False)
                if failure := self._broken_promise(proto):
                    return Outcome(treatment.relevant, failure, [])
                notes = portable.adapt(proto)
                raw.write_bytes(proto.SerializeToString())
                save(load(raw, Path(folder)), path)  # gathers the many files of a large model into two
        except Exception as error:
            return Outcome(treatment.relevant, culprit.describe(error, self.call.module), [])
        return Outcome(treatment.relevant, None, notes)

    def _export(self, way: Way, treatment: Treatment, path: Path) -> None:
        module, sample = self.call.module.eval(), self.samples[0]
        if way.dynamo:  # it takes an axis of size 1 for a constant
            sample = next((other for other in self.samples if 1 not in other.sizes.values()), sample)
        shapes = {"tensors": tuple(self.axes.get(name) for name in sample.inputs)}
        # With gradients on, attention layers keep off their fused paths, which no exporter knows.
        with torch.enable_grad():
            torch.onnx.export(
                module if isinstance(module, torch.jit.ScriptModule) else Flat(self.call, treatment).eval(),
                tuple(sample.inputs.values()),
                path,
                input_names=list(sample.inputs),
                output_names=list(sample.outputs),
                opset_version=self.opset,
                dynamo=way.dynamo,
                dynamic_axes=None if way.dynamo else self.axes,
                dynamic_shapes=shapes if way.dynamo and self.axes else None,
            )

    def _broken_promise(self, proto: onnx.ModelProto) -> str | None:
        """The dynamo exporter falls back in silence."""
        opset = next((entry.version for entry in proto.opset_import if not entry.domain), self.opset)
        if opset != self.opset:
            return f"it wrote opset {opset} instead of {self.opset}"
        for value in proto.graph.input:
            for axis, label in self.axes.get(value.name, {}).items():
                if size := value.type.tensor_type.shape.dim[axis].dim_value:
                    return f"it fixed axis {label!r} of {value.name!r} at {size}"
        return None
