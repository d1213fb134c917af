"""Finds the files that a model hub ships with a model, such as `tokenizer.json`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortcheck.errors import UsageError


@dataclass(frozen=True)
class Companions:
    """They lie beside a model, or one folder up, as hubs keep the ONNX files in a subfolder."""

    models: Sequence[Path] = ()
    """The model, and then its reference."""

    def find(self, name: str) -> Path | None:
        """Return the nearest file of this name."""
        for model in self.models:
            for folder in (model.parent, model.absolute().parent.parent):
                if (folder / name).is_file():
                    return folder / name
        return None

    def read(self, name: str) -> dict[str, Any]:
        """Return the JSON object in such a file, or an empty one if there is no file."""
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
