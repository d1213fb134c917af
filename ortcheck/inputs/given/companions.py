"""Finds the files that a model hub ships with a model, such as `tokenizer.json`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError


@dataclass(frozen=True)
class Companions:
    """A finder for the configuration files that come with a model.

    It searches the model's folder and its parent, because model hubs often keep the ONNX files in a subfolder.
    """

    models: Sequence[Path] = ()
    """The paths to search next to, in order: the model, and then the `--reference` model if there is one."""

    def find(self, name: str) -> Path | None:
        """Return the path of the nearest file with this name, or None if there is none."""
        for model in self.models:
            for folder in (model.parent, model.absolute().parent.parent):
                if (folder / name).is_file():
                    return folder / name
        return None

    def read(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the nearest file with this name, or an empty dict if there is no such file."""
        path = self.find(name)
        if path is None:
            return {}
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} cannot be read as JSON ({error}); correct it.") from None
        if not isinstance(document, dict):
            raise UsageError(f"{path} does not hold a JSON object; correct it.")
        return document
