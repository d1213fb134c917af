"""Turns each line of a text file into a sample, using the model's own tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortcheck.errors import UsageError
from ortcheck.graph import shapes
from ortcheck.graph.model import Model
from ortcheck.graph.walk import Array
from ortcheck.inputs.decoder import CACHE
from ortcheck.inputs.given.companions import Companions
from ortcheck.inputs.given.formats import Arrays
from ortcheck.inputs.roles import Purpose, Role, role_of
from ortcheck.inputs.usage import Usage

_TOKENIZER = "tokenizer.json"
# The position ids of these model types start at 2, so two rows of the position embedding hold no token.
_RESERVED_POSITIONS = {"roberta": 2, "xlm-roberta": 2, "camembert": 2, "mpnet": 2}


def lines_of(path: Path) -> dict[str, str]:
    """Return the non-blank lines of a UTF-8 file, keyed by sample name. Raise `UsageError` if there are none."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"  # reported below, together with UTF-16, which can decode as UTF-8 with null characters
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check the path.") from None
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8.")
    lines = {f"{path.name} line {number}": line.strip() for number, line in enumerate(text.split("\n"), 1)}
    if not any(lines.values()):
        raise UsageError(f"{path} holds no text; write one sample on each line.")
    return {name: line for name, line in lines.items() if line}


@dataclass(frozen=True)
class TextReader:
    """A converter from a line of text to the inputs of one model."""

    model: Model
    roles: Mapping[str, Role]
    ids: str
    """The name of the input that takes the token ids, or the text itself if the model takes strings."""
    tokenizer: Any
    """The tokenizer, or None if the model takes strings."""
    config: Mapping[str, Any]
    """The contents of the model's `config.json`, or an empty mapping if there is none."""
    note: str
    """A sentence for the report that says how the text was prepared."""

    @classmethod
    def for_model(cls, model: Model, companions: Companions) -> "TextReader":
        """Build the reader for a model. Raise `UsageError` if the model takes no text or its tokenizer is missing."""
        usage = Usage(model)
        roles = {name: role_of(usage, name) for name in model.index.inputs}
        types = {name: shapes.dtype(value.type) for name, value in model.index.inputs.items()}
        if [dtype.kind for dtype in types.values()] == ["O"]:
            return cls(model, roles, next(iter(types)), None, {}, "Each line was given to the model as a string.")

        tables = {name: role.limit or 0 for name, role in roles.items() if role.purpose is Purpose.IDS}
        ids = "input_ids" if "input_ids" in roles else max(tables, key=tables.__getitem__, default=None)
        if ids is None:
            raise UsageError("--inputs has a text file, but no input of the model takes token ids; give arrays.")
        path = companions.find(_TOKENIZER)
        if path is None:
            raise UsageError(f"--inputs has a text file, but there is no {_TOKENIZER}; put it beside the model.")
        config = companions.read("config.json")
        document = companions.read(_TOKENIZER)
        max_length = _fixed_length(model, ids) or _max_positions(config)
        tokenizer = _tokenizer(path, document, max_length)
        return cls(model, roles, ids, tokenizer, config, f"The text was tokenized with {path}.")

    def read(self, text: str) -> Arrays:
        """Return the model's inputs for one text, padded on the right if the model has a fixed sequence length."""
        if self.tokenizer is None:
            return {self.ids: self._shaped(self.ids, np.array([text], object))}
        encoding = self.tokenizer.encode(text)
        count = len(encoding.ids)
        padding = (0, (_fixed_length(self.model, self.ids) or count) - count)
        ids = np.pad(encoding.ids, padding, constant_values=self.config.get("pad_token_id") or 0)

        arrays = {}
        for name, role in self.roles.items():
            if name == self.ids:
                arrays[name] = self._shaped(name, ids)
            elif role.purpose is Purpose.CHOICE and CACHE.search(name):  # such as use_cache_branch
                arrays[name] = self._shaped(name, np.zeros(1))
            elif CACHE.search(name) and len(self._dims(name)) >= 3:
                arrays[name] = self._empty_cache(name)
            elif role.purpose is Purpose.MASK and len(self._dims(name)) == 2:
                arrays[name] = self._shaped(name, np.pad(np.ones(count), padding))
            elif role.purpose is Purpose.POSITIONS:
                arrays[name] = self._shaped(name, np.arange(ids.size))
            elif role.purpose is Purpose.LENGTH:
                arrays[name] = self._shaped(name, np.array([count]))
            elif "type" in name.lower() or "segment" in name.lower():
                arrays[name] = self._shaped(name, np.pad(encoding.type_ids, padding))
            else:
                raise UsageError(f"--inputs has a text file, but input {name!r} cannot be made from text; give arrays.")
        return arrays

    def _dims(self, name: str) -> shapes.Dims:
        dims = shapes.dims(self.model.index.inputs[name].type)
        return [None, None] if dims is None else dims

    def _shaped(self, name: str, row: Array) -> Array:
        """Broadcast one row of values to the input's rank and fixed batch size, and cast it to the input's type."""
        dims = self._dims(name)
        leading = [dim if isinstance(dim, int) else 1 for dim in dims[:-1]]
        array = np.broadcast_to(row, (*leading, row.size)) if dims else row.reshape(())
        return array.astype(shapes.dtype(self.model.index.inputs[name].type), order="C")

    def _empty_cache(self, name: str) -> Array:
        """Build an empty key-value cache of shape [batch, heads, 0, head size] for the input `name`.

        Sizes that the model leaves dynamic come from `config.json`. Raises `UsageError` if a size is still unknown.
        """
        config, dims = self.config, self._dims(name)
        heads = config.get("num_attention_heads") or config.get("n_head")
        width = config.get("hidden_size") or config.get("n_embd")
        head_size = config.get("head_dim") or (width // heads if heads and width else None)
        defaults = [head_size, 0, config.get("num_key_value_heads") or heads, 1, 1]  # the last axis first
        sizes = [dim if isinstance(dim, int) else size for dim, size in zip(dims[::-1], defaults, strict=False)]
        sizes.reverse()
        if len(sizes) != len(dims) or 0 not in sizes or not all(isinstance(size, int) for size in sizes):
            raise UsageError(
                f"the shape of the empty cache {name!r} is not known; put config.json beside the model, or give arrays."
            )
        return np.zeros([size or 0 for size in sizes], shapes.dtype(self.model.index.inputs[name].type))


def _fixed_length(model: Model, ids: str) -> int | None:
    """Return the fixed sequence length of the input named `ids`, or None if the length is dynamic."""
    length = (shapes.dims(model.index.inputs[ids].type) or [None])[-1]
    return length if isinstance(length, int) else None


def _max_positions(config: Mapping[str, Any]) -> int | None:
    """Return how many tokens the model's position embedding holds, or None if `config` does not say."""
    rows = config.get("max_position_embeddings") or config.get("n_positions")
    return rows - _RESERVED_POSITIONS.get(config.get("model_type", ""), 0) if isinstance(rows, int) else None


def _tokenizer(path: Path, document: dict[str, Any], max_length: int | None) -> Any:
    """Build a tokenizer from the parsed `tokenizer.json`, with no padding and with truncation at `max_length`."""
    try:
        import tokenizers
    except ImportError:
        raise UsageError("text inputs need the tokenizers package; run pip install tokenizers.") from None

    # Edit the JSON, because its format is the same in every tokenizers release, unlike the methods for these options.
    document["padding"] = None
    if max_length:
        document["truncation"] = {
            "direction": "Right",
            "max_length": max_length,
            "strategy": "LongestFirst",
            "stride": 0,
        }
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(document))
        # From tokenizers 1.0 on, only a compiled tokenizer can encode.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # tokenizers raises plain Exception
        raise UsageError(f"{path} cannot be loaded ({error}); save it again with the tokenizers package.") from None
