"""Makes a sample of each image, in the layout, size and channels that the model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ortcheck.errors import UsageError
from ortcheck.graph import shapes, walk
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs.given import preprocessing
from ortcheck.inputs.given.companions import Companions
from ortcheck.inputs.given.formats import Arrays
from ortcheck.inputs.given.preprocessing import Preprocessing

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageReader:
    """Reads images for the one input of a model that takes them."""

    model: Model
    input: str
    channels: int
    is_channels_last: bool
    steps: Preprocessing

    @classmethod
    def for_model(cls, model: Model, companions: Companions) -> "ImageReader":
        """Find the input and its preprocessing. Raises `UsageError` if the model takes no image, or more than that."""
        names = [name for name in model.index.inputs if not _is_pixel_mask(model, name)]
        layout = _layout(model, names[0]) if len(names) == 1 else None
        if layout is None:
            takes = ", ".join(f"{name} {shapes.text(_dims(model, name))}" for name in names)
            raise UsageError(f"--inputs has images, but the model does not take one image ({takes}); give arrays.")
        channels, is_channels_last = layout
        dims = _dims(model, names[0])
        height, width = dims[-3:-1] if is_channels_last else dims[-2:]
        steps = preprocessing.find(companions)
        if isinstance(height, int) or isinstance(width, int):
            usual = steps.crop or (steps.resize if isinstance(steps.resize, tuple) else (224, 224))
            sizes = [
                size if isinstance(size, int) else other for size, other in zip((height, width), usual, strict=True)
            ]
            steps = steps.for_size((sizes[0], sizes[1]))
        return cls(model, names[0], channels, is_channels_last, steps)

    @property
    def note(self) -> str:
        """Say how the images were prepared."""
        how = f"as {self.steps.source} says"
        if self.steps.source is None:
            how = "as for ImageNet, since no preprocessor_config.json or timm config.json lies beside the model"
        if self.steps.not_followed:
            how += f", but without {', '.join(self.steps.not_followed)}"
        return f"The images were resized{'' if self._takes_integers else ' and normalized'} {how}."

    def read(self, path: Path) -> Arrays:
        """Return the model's inputs for one image."""
        try:
            with Image.open(path) as opened:
                image = self._resized(self._converted(ImageOps.exif_transpose(opened)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(f"{path} cannot be read as an image ({error}); convert it to PNG, or remove it.") from None

        pixels = self._normalized(np.asarray(image).reshape(image.height, image.width, self.channels))
        arrays = {
            self.input: self._batched(self.input, pixels if self.is_channels_last else pixels.transpose(2, 0, 1), 3)
        }
        for name in self.model.index.inputs.keys() - {self.input}:
            fixed = _dims(self.model, name)[-2:]
            size = [dim if isinstance(dim, int) else size for dim, size in zip(fixed, pixels.shape, strict=False)]
            arrays[name] = self._batched(name, np.ones(size), 2)
        return arrays

    @property
    def _takes_integers(self) -> bool:
        return shapes.dtype(self.model.index.inputs[self.input].type).kind in "iu"

    def _converted(self, image: Image.Image) -> Image.Image:
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert(_MODES[self.channels])

    def _resized(self, image: Image.Image) -> Image.Image:
        steps = self.steps
        if isinstance(steps.resize, int):
            factor = steps.resize / min(image.size)
            if steps.longest_edge:
                factor = min(factor, steps.longest_edge / max(image.size))
            # The small addend keeps rounding from costing the shorter edge a pixel.
            width, height = (max(int(edge * factor + 1e-6), 1) for edge in image.size)
            image = image.resize((width, height), steps.resampling)
        elif steps.resize:
            image = image.resize(steps.resize[::-1], steps.resampling)
        if steps.multiple_of > 1 and not isinstance(steps.resize, tuple):
            width, height = (math.ceil(edge / steps.multiple_of) * steps.multiple_of for edge in image.size)
            image = image.resize((width, height), steps.resampling)
        if steps.crop:
            height, width = steps.crop
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return image

    def _normalized(self, pixels: Array) -> Array:
        """A model that takes integers normalizes them itself."""
        if not self._takes_integers:
            mean, std = (self._per_channel(values) for values in (self.steps.mean, self.steps.std))
            pixels = (pixels * self.steps.scale - mean) / std
        return pixels[..., ::-1] if self.steps.is_bgr else pixels

    def _per_channel(self, values: Sequence[float]) -> Array:
        return np.array(values if len(values) == self.channels else np.mean(values))

    def _batched(self, name: str, array: Array, rank: int) -> Array:
        """Add the batch axis, at the size that the model fixes, and cast."""
        leading = [dim if isinstance(dim, int) else 1 for dim in _dims(self.model, name)[:-rank]]
        dtype = shapes.dtype(self.model.index.inputs[name].type)
        return np.broadcast_to(array, (*leading, *array.shape)).astype(dtype, order="C")


def _dims(model: Model, name: str) -> shapes.Dims:
    return shapes.dims(model.index.inputs[name].type) or []


def _is_pixel_mask(model: Model, name: str) -> bool:
    """Detectors take one beside the image, to mark the padding of a batch."""
    return len(model.index.inputs) > 1 and "mask" in name.lower() and len(_dims(model, name)) == 3


def _layout(model: Model, name: str) -> tuple[int, bool] | None:
    """Return the number of channels, and whether they come last. None if the input is no image."""
    dims = _dims(model, name)
    if len(dims) not in (3, 4):
        return None
    first, last = dims[-3], dims[-1]
    if isinstance(last, int) and last in _MODES and first not in _MODES:
        return last, True
    if isinstance(first, int) and first in _MODES and (len(dims) == 4 or first > 1):
        return first, False
    if len(dims) == 3 or isinstance(first, int):
        return None

    # Exporters often leave the channels open. The first convolution knows them.
    convolution = next((node for node in walk.with_inner(model.index.nodes) if node.op_type == "Conv"), None)
    weight = shapes.dims(model.type_of(convolution.input[1])) if convolution else None
    channels = weight[1] if weight and len(weight) == 4 else 3
    return (channels if isinstance(channels, int) and channels in _MODES else 3), "channel" in str(last).lower()
