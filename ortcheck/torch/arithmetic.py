"""Complex arithmetic on pairs. Any operand may also be a real tensor or a number."""

import functools
import math
from collections.abc import Callable
from operator import matmul, mul
from typing import Any

import torch
from torch import Tensor

from ortcheck.torch.pairs import NoRealFormError, Pair, handles, is_complex, lift, pair, parts


@handles("abs absolute")
def magnitude(z: Tensor) -> Tensor:
    return _power(lift(z)).sqrt()


@handles("angle")
def phase(z: Tensor) -> Tensor:
    z = lift(z)
    return atan2(z.im, z.re)


@handles("atan2 arctan2")
def atan2(y: Tensor, other: Tensor) -> Tensor:
    """The exporter's own gives -pi on the negative real axis, where the first and last bins of a spectrum lie."""
    slope = torch.atan(y / other)
    turned = torch.where(other < 0, torch.where(y < 0, slope - math.pi, slope + math.pi), slope)
    return torch.where(other == 0, torch.sign(y) * (math.pi / 2), turned)


@handles("polar")
def polar(abs: Tensor, angle: Tensor) -> Pair:
    return pair(abs * angle.cos(), abs * angle.sin())


@handles("conj conj_physical")
def conjugate(z: Tensor) -> Pair:
    z = lift(z)
    return pair(z.re, -z.im)


@handles("neg negative")
def negate(z: Tensor) -> Pair:
    z = lift(z)
    return pair(-z.re, -z.im)


@handles("add radd")
def add(a: Any, other: Any, *, alpha: Any = 1) -> Pair:
    (ar, ai), (br, bi) = parts(a), parts(other if alpha == 1 else _scaled(other, alpha))
    re = ar + br
    im = ai + bi if ai is not None and bi is not None else bi if ai is None else ai
    # A part that only one side has must still take the shape of the sum.
    same_shape = isinstance(ai, Tensor) and isinstance(bi, Tensor)
    return pair(re, im if same_shape else im + torch.zeros_like(re))


@handles("sub subtract")
def subtract(a: Any, other: Any, *, alpha: Any = 1) -> Pair:
    return add(a, other, alpha=-alpha)


@handles("rsub")
def subtract_from(a: Any, other: Any) -> Pair:
    return subtract(other, a)


@handles("mul multiply rmul")
def multiply(a: Any, other: Any) -> Pair:
    return _product(mul, a, other)


@handles("matmul mm bmm")
def multiply_matrices(a: Tensor, other: Tensor) -> Pair:
    return _product(matmul, a, other)


@handles("einsum")
def einsum(equation: str, *operands: Any) -> Pair:
    if len(operands) == 1 and not isinstance(operands[0], Tensor):
        operands = tuple(operands[0])
    return _product(functools.partial(torch.einsum, equation), *operands)


@handles("div divide truediv true_divide")
def divide(a: Any, other: Any, *, rounding_mode: None = None) -> Pair:
    if isinstance(other, complex):
        return multiply(a, 1 / other)
    if is_complex(other):
        a, other = multiply(a, conjugate(other)), _power(lift(other))
    re, im = parts(a)
    return pair(re / other, im / other)


@handles("rdiv rtruediv")
def divide_into(a: Any, other: Any) -> Pair:
    return divide(other, a)


@handles("reciprocal")
def reciprocal(z: Tensor) -> Pair:
    return divide(1, z)


@handles("sgn")
def direction(z: Tensor) -> Pair:
    size = magnitude(z)
    return divide(z, torch.where(size == 0, torch.ones_like(size), size))


@handles("exp")
def exponential(z: Tensor) -> Pair:
    z = lift(z)
    return polar(z.re.exp(), z.im)


@handles("log")
def logarithm(z: Tensor) -> Pair:
    return pair(magnitude(z).log(), phase(z))


@handles("square")
def square(z: Tensor) -> Pair:
    return multiply(z, z)


@handles("sqrt")
def square_root(z: Tensor) -> Pair:
    return power(z, 0.5)


@handles("pow")
def power(z: Tensor, exponent: Any) -> Pair:
    if is_complex(exponent):
        raise NoRealFormError("pow with a complex exponent")
    if not isinstance(exponent, Tensor) and exponent == 2:
        return square(z)
    return polar(magnitude(z) ** exponent, phase(z) * exponent)


def _power(z: Pair) -> Tensor:
    return z.re * z.re + z.im * z.im


def _scaled(value: Any, factor: Any) -> Any:
    is_plain = not isinstance(value, Tensor) or not (is_complex(value) or is_complex(factor))
    return value * factor if is_plain else multiply(value, factor)


def _product(function: Callable[..., Tensor], *operands: Any) -> Pair:
    """Expands a function that is linear in each operand, as in (a + bi)(c + di) = (ac - bd) + (ad + bc)i."""
    terms: list[tuple[int, tuple[Any, ...]]] = [(0, ())]
    for operand in operands:
        choices = [(turns, part) for turns, part in enumerate(parts(operand)) if part is not None]
        terms = [(turns + more, (*chosen, part)) for turns, chosen in terms for more, part in choices]
    sums: dict[int, Tensor] = {}
    for turns, chosen in sorted(terms, key=lambda term: term[0]):  # the power of i; the first two are positive
        term, axis = function(*chosen), turns % 2
        sums[axis] = term if axis not in sums else sums[axis] + term if turns % 4 < 2 else sums[axis] - term
    return pair(sums[0], sums[1])
