"""Reads the samples that are not arrays yet: images, and lines of text."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ortcheck.config import folders
from ortcheck.errors import UsageError
from ortcheck.graph.model import Model
from ortcheck.inputs.given import formats, texts
from ortcheck.inputs.given.companions import Companions
from ortcheck.inputs.given.formats import Arrays

if TYPE_CHECKING:
    from ortcheck.inputs.given.images import ImageReader

# With those that Pillow cannot read, so that they are refused by name, and not passed over.
_IMAGES = frozenset(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .jxl .pgm .png .ppm .tif .tiff .webp".split())
_ARRAYS = frozenset({".npy", ".npz", ".pb"})


@dataclass
class Media:
    """Prepares them for one model."""

    model: Model
    companions: Companions
    must_be_exact: bool = False
    """Whether the samples must be the very ones that the user's expected outputs were computed from."""
    notes: dict[str, None] = field(default_factory=dict)
    """How they were prepared."""

    def read(self, path: Path) -> dict[str, Arrays] | None:
        """Return the samples at a path by their names, or None if it holds neither images nor text."""
        if path.suffix.lower() == ".txt" and path.is_file():
            lines = texts.lines_of(path)
            self.notes[self._text_reader.note] = None
            return {name: self._text_reader.read(line) for name, line in lines.items()}
        images = _images_at(path)
        if not images:
            return None
        steps = self._image_reader.steps
        if self.must_be_exact and (steps.not_followed or not steps.source):
            raise UsageError(f"--expected needs the exact inputs. {self._image_reader.note[:-1]}; give arrays.")
        self.notes[self._image_reader.note] = None
        folder = path if path.is_dir() else path.parent
        return {image.relative_to(folder).as_posix(): self._image_reader.read(image) for image in images}

    @cached_property
    def _image_reader(self) -> "ImageReader":
        from ortcheck.inputs.given.images import ImageReader  # only now, as it imports Pillow

        return ImageReader.for_model(self.model, self.companions)

    @cached_property
    def _text_reader(self) -> texts.TextReader:
        return texts.TextReader.for_model(self.model, self.companions)


def _images_at(path: Path) -> list[Path]:
    """List the images in a folder and its subfolders. A folder of arrays may hold pictures of them, which are none."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in _IMAGES and path.is_file() else []
    files = [folder / name for folder, names in folders.walk(path) for name in names]
    if any(file.suffix.lower() in _ARRAYS for file in files):
        return []
    return formats.in_order(file for file in files if file.suffix.lower() in _IMAGES)
