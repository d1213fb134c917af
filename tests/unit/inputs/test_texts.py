"""Samples from lines of text."""

import json
from pathlib import Path

import pytest
from models import numbers, text, write

from ortcheck.errors import UsageError
from ortcheck.graph.load import load
from ortcheck.inputs import given

pytest.importorskip("tokenizers", reason="needs the extra `text`")

TOKENIZER = {
    "version": "1.0",
    "truncation": None,
    "padding": None,
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": None,
    "decoder": None,
    "model": {
        "type": "WordPiece",
        "unk_token": "?",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {"?": 0, "ship": 1, "it": 2, "café": 3},
    },
}


def read(ort, lines=b"ship it\n", size="T", more="", tokenizer=TOKENIZER, **config):
    source = text(f"""g (int64[N,{size}] input_ids, int64[N,{size}] attention_mask {more}) => (float[N,{size},2] y)
        <float[4,2] table = {numbers(8)}> {{ y = Gather(table, input_ids) }}""")
    path = write(source, "hub/onnx/model.onnx")
    if tokenizer:
        Path("hub/tokenizer.json").write_text(json.dumps(tokenizer))
    Path("hub/config.json").write_text(json.dumps(config))
    Path("prompts.txt").write_bytes(lines)
    return given.read(load(path, ort.folder), [Path("prompts.txt")], [], [path]).samples


def as_lists(sample):
    return {name: array.tolist() for name, array in sample.values.items()}


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_each_line_is_a_sample(ort, encoding, end):
    first, second = read(ort, f"ship it{end} {end}café".encode(encoding))
    assert (first.name, second.name) == ("prompts.txt line 1", "prompts.txt line 3")
    assert as_lists(first) == {"input_ids": [[1, 2]], "attention_mask": [[1, 1]]}
    assert as_lists(second)["input_ids"] == [[3]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused_as_such(ort, encoding):
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read(ort, "café".encode(encoding))


def test_a_fixed_length_is_padded_or_cut_off(ort):
    short, long = read(ort, b"ship it\nit it it it ship\n", size=3)
    assert as_lists(short) == {"input_ids": [[1, 2, 0]], "attention_mask": [[1, 1, 0]]}
    assert as_lists(long)["input_ids"] == [[2, 2, 2]]


def test_a_text_ends_with_the_position_embedding(ort):
    (sample,) = read(ort, b"it " * 20, max_position_embeddings=8)
    assert sample.values["input_ids"].shape == (1, 8)


def test_a_decoder_gets_its_positions_and_an_empty_cache(ort):
    more = ', int64[N,T] position_ids, float16[N,2,P,D] "past_key_values.0.key", bool[1] use_cache_branch'
    (sample,) = read(ort, more=more, hidden_size=32, num_attention_heads=4)
    cache = sample.values["past_key_values.0.key"]
    assert (cache.shape, cache.dtype) == ((1, 2, 0, 8), "float16")
    assert (as_lists(sample)["position_ids"], as_lists(sample)["use_cache_branch"]) == ([[0, 1]], [False])


def test_what_is_missing_is_named(ort):
    with pytest.raises(UsageError, match=r"no tokenizer\.json"):
        read(ort, tokenizer=None)
    with pytest.raises(UsageError, match="'style' cannot be made from text"):
        read(ort, more=", float[1,8] style")
