"""Downloads trained models, converts them to float16 and int8, and plants damage in copies. `lossy.py` scores these.

python -P benchmarks/lossy_models.py FOLDER [NAME...]

It needs torch, transformers, onnx and onnxruntime, and the photos of scikit-image (`pip install --no-deps` is enough).
`-P` keeps `kernels.py` in this folder from hiding a package that transformers imports.
Each model gets a folder with `model.onnx`, its configuration, real inputs, and files named `healthy_*` and `damaged_*`.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from PIL import Image

# The limits in `ortcheck/compare/metrics/loss.py` were chosen with these in view.
TUNED_ON = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "e5": ("intfloat/e5-small-v2", "AutoModel"),
}
HELD_OUT = {
    "resnet-18": ("microsoft/resnet-18", "AutoModelForImageClassification"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "ner": ("dslim/bert-base-NER", "AutoModelForTokenClassification"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "sentiment": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
    "squad": ("distilbert/distilbert-base-cased-distilled-squad", "AutoModelForQuestionAnswering"),
}
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"]
CALIBRATION = ["motorcycle_left.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "camera.png", *PHOTOS]
TEXTS = [
    "The film was a delight from the first scene to the last.",
    "I waited an hour for cold soup, and nobody said sorry.",
    "Who built the lighthouse? It was built by the harbour board of Leith in 1821.",
    "Water boils at a lower temperature on a mountain, because the air is thinner.",
    "How many people live in Berlin? Berlin has about 3.7 million inhabitants.",
    "The plot drags, the jokes fall flat, and the ending makes no sense.",
    "Ship it on Friday, if the tests are green.",
    "What do pandas eat? The bridge was closed for repairs until May.",
    "A warm and clever book that I will gladly read again.",
    "Mix flour, water, salt and yeast, and let the dough rest for an hour.",
]


def export(repository: str, kind: str, folder: Path) -> list[dict[str, np.ndarray]]:
    """Write `model.onnx` with its inputs, and return samples to calibrate on."""
    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager").eval()
    model.config.save_pretrained(folder)
    if model.main_input_name == "pixel_values":
        shutil.copyfile(hf_hub_download(repository, "preprocessor_config.json"), folder / "preprocessor_config.json")
        photos = Path(importlib.util.find_spec("skimage").origin).parent / "data"
        (folder / "inputs").mkdir(exist_ok=True)
        for name in PHOTOS:
            shutil.copy(photos / name, folder / "inputs")
        processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
        samples = [
            dict(processor(Image.open(photos / name).convert("RGB"), return_tensors="np")) for name in CALIBRATION
        ]
        axes = {0: "batch"}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "inputs.txt").write_text("\n".join(TEXTS) + "\n")
        samples = [dict(tokenizer(text, return_tensors="np", return_token_type_ids=False)) for text in TEXTS]
        axes = {0: "batch", 1: "sequence"}

    names = list(samples[0])
    example = tuple(torch.from_numpy(samples[0][name]) for name in names)
    wrapped = WithPlainOutputs(model, names)
    outputs = wrapped.output_names(example)
    dynamic = dict.fromkeys(names, axes)
    torch.onnx.export(
        wrapped,
        example,
        folder / "model.onnx",
        input_names=names,
        output_names=outputs,
        dynamic_axes=dynamic,
        dynamo=False,
    )
    return samples


class WithPlainOutputs(torch.nn.Module):
    """Takes positional inputs, and gives the logits or else the hidden states."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval()

    def by_name(self, inputs: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
        results = self.model(**dict(zip(self.names, inputs, strict=True)))
        return {name: value for name, value in results.items() if "logits" in name or name == "last_hidden_state"}

    def output_names(self, inputs: tuple[torch.Tensor, ...]) -> list[str]:
        return list(self.by_name(inputs))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.by_name(inputs).values())


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict[str, np.ndarray]]) -> None:
        self.rest = iter(samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.rest, None)


def to_float16(source: Path, target: Path) -> None:
    model = convert_float_to_float16(str(source), keep_io_types=True)
    OnnxModel(model).topological_sort()
    onnx.save(model, target)


def to_int8_weights(source: Path, target: Path) -> None:
    """One scale for each channel, and activations in float32."""
    model = onnx.load(source)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    added = []
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul") and (tensor := stored.pop(node.input[1], None)):
            weight, axis, name = numpy_helper.to_array(tensor), int(node.op_type == "MatMul"), tensor.name
            scale = np.abs(weight).max(tuple(i for i in range(weight.ndim) if i != axis), keepdims=True) / 127 + 1e-12
            tensor.CopyFrom(numpy_helper.from_array(np.rint(weight / scale).astype(np.int8), f"{name}/int8"))
            model.graph.initializer.append(numpy_helper.from_array(scale.ravel().astype(np.float32), f"{name}/scale"))
            added.append(helper.make_node("DequantizeLinear", [tensor.name, f"{name}/scale"], [name], name, axis=axis))
    nodes = [*added, *model.graph.node]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    onnx.save(model, target)


def to_int8(source: Path, target: Path, samples: list[dict[str, np.ndarray]]) -> None:
    """As ONNX Runtime's guide has it: static for a convolutional network, and dynamic for a transformer."""
    operators = [node.op_type for node in onnx.load(source).graph.node]
    if operators.count("Conv") > 1:
        quantization.quantize_static(
            source, target, Reader(samples), per_channel=True, activation_type=quantization.QuantType.QUInt8
        )
    else:
        quantization.quantize_dynamic(source, target, op_types_to_quantize=["MatMul"], per_channel=True)


def with_one_weight_reversed(source: Path, target: Path) -> None:
    """The input channels of a layer in the middle are in the wrong order."""
    model = onnx.load(source)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in stored]
    node = layers[len(layers) // 2 + 1]
    tensor = stored[node.input[1]]
    tensor.CopyFrom(
        numpy_helper.from_array(np.flip(numpy_helper.to_array(tensor), int(node.op_type == "Conv")), tensor.name)
    )
    onnx.save(model, target)


def with_other_activation(source: Path, target: Path) -> None:
    """Each Relu leaks a little, and each Gelu is a HardSwish."""
    model = onnx.load(source)
    for node in model.graph.node:
        if other := {"Relu": "LeakyRelu", "Gelu": "HardSwish"}.get(node.op_type):
            node.op_type = other
            node.ClearField("attribute")
    onnx.save(model, target)


def with_output_steps(source: Path, target: Path, step: float, limit: float) -> None:
    """The first output is rounded to steps and clipped, as by a quantizer with a wrong range."""
    model = onnx.load(source)
    graph, name = model.graph, model.graph.output[0].name
    maker = next(node for node in graph.node if name in node.output)
    maker.output[0] = "exact"
    for key, value in {"step": step, "low": -limit, "high": limit}.items():
        graph.initializer.append(numpy_helper.from_array(np.float32(value), key))
    for operator, inputs, result in [
        ("Div", ["exact", "step"], "steps"),
        ("Round", ["steps"], "whole"),
        ("Mul", ["whole", "step"], "rounded"),
        ("Clip", ["rounded", "low", "high"], name),
    ]:
        graph.node.append(helper.make_node(operator, inputs, [result], f"planted/{operator}"))
    onnx.save(model, target)


def build(repository: str, kind: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    samples = export(repository, kind, folder)
    model, scratch = folder / "model.onnx", folder / "scratch.onnx"
    to_float16(model, folder / "healthy_float16.onnx")
    to_int8_weights(model, folder / "healthy_int8_weights.onnx")
    to_int8(model, folder / "healthy_int8.onnx", samples)

    with_one_weight_reversed(model, scratch)
    to_int8_weights(scratch, folder / "damaged_int8_layer.onnx")
    with_other_activation(model, scratch)
    to_float16(scratch, folder / "damaged_float16_activation.onnx")
    scratch.unlink()

    session = onnxruntime.InferenceSession(model)
    values = np.concatenate([session.run(None, sample)[0].ravel() for sample in samples])
    weights_only = folder / "healthy_int8_weights.onnx"
    # The output shares its scale with something far larger, or was calibrated on inputs that were too quiet.
    with_output_steps(weights_only, folder / "damaged_int8_coarse.onnx", 2 * values.std(), 1e9)
    with_output_steps(weights_only, folder / "damaged_int8_clipped.onnx", values.std() / 100, np.median(np.abs(values)))


if __name__ == "__main__":
    models = TUNED_ON | HELD_OUT
    for name in sys.argv[2:] or models:
        build(*models[name], Path(sys.argv[1], name))
        print("built", name, flush=True)
