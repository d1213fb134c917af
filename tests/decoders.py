"""A small decoder with a key-value cache, in which each kind of export mistake can be planted."""

import numpy as np
import onnx
from models import numbers, text

MISTAKES = {
    "positions restart": {"first_position": "zero"},
    "no causal mask": {"visible": "Or(earlier, yes)"},
    "cache in the wrong order": {"keys": "new_keys, past_key"},
    "cache is not extended": {"present": "new_keys"},
}
_SIGNATURE = """(int64[batch,T] input_ids, float[batch,P,8] past_key, float[batch,P,8] past_value{switch})
    => (float[batch,T,20] logits, float[batch,?,8] present_key, float[batch,?,8] present_value)"""
_WEIGHTS = f"""<float[20,8] words = {numbers(160)}, float[200,8] places = {numbers(1600, 1)},
    float[8,8] wk = {numbers(64, 2)}, float[8,8] wv = {numbers(64, 3)}, float[8,20] head = {numbers(160, 4)},
    int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}},
    float low = {{-1e9}}, bool yes = {{1}}, float scale = {{0.2}}>"""


def body(first_position="cached", visible="Identity(earlier)", keys="past_key, new_keys", present="keys", prefix=""):
    return f"""ids_shape = Shape(input_ids) count = Gather(ids_shape, one) cache_shape = Shape(past_key)
    cached = Gather(cache_shape, one) total = Add(cached, count) end = Add({first_position}, count)
    [{prefix}positions] positions = Range({first_position}, end, one) placed = Gather(places, positions)
    embedded = Gather(words, input_ids) [{prefix}embed] h = Add(embedded, placed)
    new_keys = MatMul(h, wk) new_values = MatMul(h, wv)
    [{prefix}join] keys = Concat<axis=1>({keys}) {prefix}present_value = Concat<axis=1>(past_value, new_values)
    {prefix}present_key = Identity({present}) turned = Transpose<perm=[0,2,1]>(keys) raw = MatMul(h, turned)
    scores = Mul(raw, scale) rows = Range(cached, total, one) column = Unsqueeze(rows, last)
    every = Range(zero, total, one)
    earlier = LessOrEqual(every, column) visible = {visible} masked = Where(visible, scores, low)
    [{prefix}softmax] weights = Softmax(masked) mixed = MatMul(weights, {prefix}present_value)
    {prefix}logits = MatMul(mixed, head)"""


def plain(**mistake):
    return text(f"g {_SIGNATURE.format(switch='')} {_WEIGHTS} {{ {body(**mistake)} }}")


def merged(**mistake):
    """The mistake is only in the branch with a cache."""

    def branch(prefix, **mistake):
        outputs = ", ".join(f"float[?,?,?] {prefix}{name}" for name in ("logits", "present_key", "present_value"))
        return f"{prefix} () => ({outputs}) {{ {body(prefix=prefix, **mistake)} }}"

    branches = f"then_branch={branch('step_', **mistake)}, else_branch={branch('prompt_')}"
    signature = _SIGNATURE.format(switch=", bool[1] use_cache_branch")
    return text(f"g {signature} {_WEIGHTS} {{ logits, present_key, present_value = If<{branches}>(use_cache_branch) }}")


def grouped(lengths="Sub(sums, one)"):
    """One GroupQueryAttention whose head size is symbolic, as onnxruntime-genai's builder writes it."""
    cache = "float[batch,1,{},head_size]"
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    g (int64[batch,T] input_ids, int64[batch,total] attention_mask,
    {cache.format("P")} past_key, {cache.format("P")} past_value)
    => (float[batch,T,32] logits, {cache.format("total")} present_key, {cache.format("total")} present_value)
    <float[20,8] words = {numbers(160)}, float[8,64] w = {numbers(512, 1)}, int64[1] one = {{1}}, int64 axis = {{1}}> {{
    h = Gather(words, input_ids) qkv = MatMul(h, w) sums = ReduceSum<keepdims=0>(attention_mask, one)
    wide = {lengths} lengths = Cast<to=6>(wide) shape = Shape(attention_mask) size = Gather(shape, axis)
    count = Cast<to=6>(size) [attend] logits, present_key, present_value =
    com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, scale=0.02>
    (qkv, , , past_key, past_value, lengths, count) }}""")


def prompt(length=6):
    empty = np.zeros((1, 0, 8), "f4")
    return {"input_ids": np.arange(length)[None], "past_key": empty, "past_value": empty}
