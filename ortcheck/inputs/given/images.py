"""Turns each image file into a sample with the layout, size and channels that the model takes."""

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

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # the Pillow mode for each number of channels


@dataclass(frozen=True)
class ImageReader:
    """A converter from an image file to the inputs of a model that has one image input."""

    model: Model
    input: str
    channels: int
    is_channels_last: bool
    steps: Preprocessing

    @classmethod
    def for_model(cls, model: Model, companions: Companions) -> "ImageReader":
        """Build the reader for a model, finding its image input and its preprocessing.

        Raises `UsageError` unless the model's inputs are exactly one image and, optionally, pixel masks.
        """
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
            fixed_height = height if isinstance(height, int) else usual[0]
            fixed_width = width if isinstance(width, int) else usual[1]
            steps = steps.for_size((fixed_height, fixed_width))
        return cls(model, names[0], channels, is_channels_last, steps)

    @property
    def note(self) -> str:
        """A sentence for the report that says how the images were preprocessed."""
        how = f"according to {self.steps.source}"
        if self.steps.source is None:
            how = "as for ImageNet, because there is no preprocessor_config.json or timm config.json beside the model"
        if self.steps.not_followed:
            how += f", but without {', '.join(self.steps.not_followed)}"
        done = "resized" if self._takes_integers else "resized and normalized"
        return f"The images were {done} {how}."

    def read(self, path: Path) -> Arrays:
        """Return the model's inputs for one image file. Any pixel mask is filled with ones."""
        try:
            with Image.open(path) as opened:
                image = self._resized(self._converted(ImageOps.exif_transpose(opened)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(f"{path} cannot be read as an image ({error}); convert it to PNG, or remove it.") from None

        pixels = self._normalized(np.asarray(image).reshape(image.height, image.width, self.channels))
        in_model_layout = pixels if self.is_channels_last else pixels.transpose(2, 0, 1)
        arrays = {self.input: self._batched(self.input, in_model_layout, 3)}
        for name in self.model.index.inputs.keys() - {self.input}:
            fixed = _dims(self.model, name)[-2:]
            size = [dim if isinstance(dim, int) else size for dim, size in zip(fixed, pixels.shape, strict=False)]
            arrays[name] = self._batched(name, np.ones(size), 2)
        return arrays

    @property
    def _takes_integers(self) -> bool:
        return shapes.dtype(self.model.index.inputs[self.input].type).kind in "iu"

    def _converted(self, image: Image.Image) -> Image.Image:
        """Convert an image to 8 bits per channel and to the number of channels that the model takes."""
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit values at 255 instead of scaling them
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert(_MODES[self.channels])

    def _resized(self, image: Image.Image) -> Image.Image:
        """Resize and center-crop an image as the preprocessing specifies."""
        steps = self.steps
        if isinstance(steps.resize, int):
            factor = steps.resize / min(image.size)
            if steps.longest_edge:
                factor = min(factor, steps.longest_edge / max(image.size))
            # Adding 1e-6 keeps float rounding from making the shorter edge one pixel too short.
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
        """Scale and normalize the pixels, and reverse the channels for a BGR model.

        A model that takes integers is assumed to normalize them itself, so it gets the raw values.
        """
        if not self._takes_integers:
            mean, std = (self._per_channel(values) for values in (self.steps.mean, self.steps.std))
            pixels = (pixels * self.steps.scale - mean) / std
        return pixels[..., ::-1] if self.steps.is_bgr else pixels

    def _per_channel(self, values: Sequence[float]) -> Array:
        """Return the values as an array if there is one for each channel, and otherwise their mean."""
        return np.array(values if len(values) == self.channels else np.mean(values))

    def _batched(self, name: str, array: Array, rank: int) -> Array:
        """Add the input's leading batch axes to an array of rank `rank`, and cast it to the input's type."""
        leading = [dim if isinstance(dim, int) else 1 for dim in _dims(self.model, name)[:-rank]]
        dtype = shapes.dtype(self.model.index.inputs[name].type)
        return np.broadcast_to(array, (*leading, *array.shape)).astype(dtype, order="C")


def _dims(model: Model, name: str) -> shapes.Dims:
    return shapes.dims(model.index.inputs[name].type) or []


def _is_pixel_mask(model: Model, name: str) -> bool:
    """Return True if the input is a pixel mask, which object detectors take to mark the padding of an image."""
    return len(model.index.inputs) > 1 and "mask" in name.lower() and len(_dims(model, name)) == 3


def _layout(model: Model, name: str) -> tuple[int, bool] | None:
    """Return an image input's number of channels and whether they are its last axis, or None if it is not an image."""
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

    # Exporters often leave the channel axis dynamic, so read its size from the weights of the first Conv.
    convolution = next((node for node in walk.with_inner(model.index.nodes) if node.op_type == "Conv"), None)
    weight = shapes.dims(model.type_of(convolution.input[1])) if convolution else None
    channels = weight[1] if weight and len(weight) == 4 else 3
    if not isinstance(channels, int) or channels not in _MODES:
        channels = 3
    return channels, "channel" in str(last).lower()
