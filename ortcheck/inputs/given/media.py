"""Reads samples that need preprocessing to become arrays: images, and lines of text."""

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

# Includes formats that Pillow cannot read, so that such a file causes an error instead of being silently skipped.
_IMAGES = frozenset(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .jxl .pgm .png .ppm .tif .tiff .webp".split())
_ARRAYS = frozenset({".npy", ".npz", ".pb"})


@dataclass
class Media:
    """A reader of image and text files that preprocesses them for one model."""

    model: Model
    companions: Companions
    must_be_exact: bool = False
    """Whether preprocessing must reproduce the exact inputs from which the expected outputs were computed."""
    notes: dict[str, None] = field(default_factory=dict)
    """An ordered set of sentences for the report that say how the files were preprocessed."""

    def read(self, path: Path) -> dict[str, Arrays] | None:
        """Return the samples in a file or folder, keyed by name, or None if it holds neither images nor text."""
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
        from ortcheck.inputs.given.images import ImageReader  # deferred, because it imports Pillow

        return ImageReader.for_model(self.model, self.companions)

    @cached_property
    def _text_reader(self) -> texts.TextReader:
        return texts.TextReader.for_model(self.model, self.companions)


def _images_at(path: Path) -> list[Path]:
    """List the image file at `path`, or the images in that folder and its subfolders.

    The list is empty for a folder that also holds array files, because its images may only be pictures of those arrays.
    """
    if not path.is_dir():
        return [path] if path.suffix.lower() in _IMAGES and path.is_file() else []
    files = [folder / name for folder, names in folders.walk(path) for name in names]
    if any(file.suffix.lower() in _ARRAYS for file in files):
        return []
    return formats.in_order(file for file in files if file.suffix.lower() in _IMAGES)
