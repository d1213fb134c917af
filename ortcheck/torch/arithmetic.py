"""Complex arithmetic on pairs. Any operand may also be a real tensor or a number.

Parameters such as `other` and `abs` have torch's names, as a model may pass them by name.
"""

import functools
import math
from collections.abc import Callable
from operator import matmul, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ortcheck.torch.pairs import ComplexPair, NoRealFormError, handles, is_complex, lift, pair, parts


@handles("abs absolute")
def magnitude(z: Tensor) -> Tensor:
    """|z|, a real tensor."""
    return _squared_magnitude(lift(z)).sqrt()


@handles("angle")
def phase(z: Tensor) -> Tensor:
    """The angle of z from the positive real axis, a real tensor."""
    z = lift(z)
    return atan2(z.im, z.re)


@handles("atan2 arctan2")
def atan2(y: Tensor, other: Tensor) -> Tensor:
    """The exporter's own gives -pi on the negative real axis, where the first and last bins of a spectrum lie."""
    x = other
    angle = torch.atan(y / x)
    is_left = x < 0
    half_turned = torch.where(y < 0, angle - math.pi, angle + math.pi)
    angle = torch.where(is_left, half_turned, angle)
    return torch.where(x == 0, torch.sign(y) * (math.pi / 2), angle)


@handles("polar")
def polar(abs: Tensor, angle: Tensor) -> ComplexPair:
    """The complex tensor of this magnitude and phase."""
    return pair(abs * angle.cos(), abs * angle.sin())


@handles("conj conj_physical")
def conjugate(z: Tensor) -> ComplexPair:
    """z with its imaginary part negated."""
    z = lift(z)
    return pair(z.re, -z.im)


@handles("neg negative")
def negate(z: Tensor) -> ComplexPair:
    """-z."""
    z = lift(z)
    return pair(-z.re, -z.im)


@handles("add radd")
def add(a: Any, other: Any, *, alpha: Any = 1) -> ComplexPair:
    """a + alpha * other."""
    a_re, a_im = parts(a)
    if alpha != 1:
        other = _scaled(other, alpha)
    b_re, b_im = parts(other)

    re = a_re + b_re
    if a_im is None:
        im = b_im
    elif b_im is None:
        im = a_im
    else:
        im = a_im + b_im
    if not (isinstance(a_im, Tensor) and isinstance(b_im, Tensor)):
        im = im + torch.zeros_like(re)  # a part that only one side has must still take the shape of the sum
    return pair(re, im)


@handles("sub subtract")
def subtract(a: Any, other: Any, *, alpha: Any = 1) -> ComplexPair:
    """a - alpha * other."""
    return add(a, other, alpha=-alpha)


@handles("rsub")
def subtract_from(a: Any, other: Any) -> ComplexPair:
    """other - a."""
    return subtract(other, a)


@handles("mul multiply rmul")
def multiply(a: Any, other: Any) -> ComplexPair:
    """a * other, element by element."""
    return _product(mul, a, other)


@handles("matmul mm bmm")
def multiply_matrices(a: Tensor, other: Tensor) -> ComplexPair:
    """a @ other."""
    return _product(matmul, a, other)


@handles("einsum")
def einsum(equation: str, *operands: Any) -> ComplexPair:
    """`torch.einsum`, of any number of operands."""
    if len(operands) == 1 and not isinstance(operands[0], Tensor):  # they came as one list
        operands = tuple(operands[0])
    return _product(functools.partial(torch.einsum, equation), *operands)


@handles("div divide truediv true_divide")
def divide(a: Any, other: Any, *, rounding_mode: None = None) -> ComplexPair:
    """a / other. A complex divisor is made real by its conjugate."""
    if isinstance(other, complex):
        return multiply(a, 1 / other)
    if is_complex(other):
        a = multiply(a, conjugate(other))
        other = _squared_magnitude(lift(other))
    re, im = parts(a)
    return pair(re / other, im / other)


@handles("rdiv rtruediv")
def divide_into(a: Any, other: Any) -> ComplexPair:
    """other / a."""
    return divide(other, a)


@handles("reciprocal")
def reciprocal(z: Tensor) -> ComplexPair:
    """1 / z."""
    return divide(1, z)


@handles("sgn")
def direction(z: Tensor) -> ComplexPair:
    """z / |z|, and 0 where z is 0."""
    size = magnitude(z)
    return divide(z, torch.where(size == 0, torch.ones_like(size), size))


@handles("exp")
def exponential(z: Tensor) -> ComplexPair:
    """e to the power of z."""
    z = lift(z)
    return polar(z.re.exp(), z.im)


@handles("log")
def logarithm(z: Tensor) -> ComplexPair:
    """The principal value of the natural logarithm."""
    return pair(magnitude(z).log(), phase(z))


@handles("square")
def square(z: Tensor) -> ComplexPair:
    """z * z."""
    return multiply(z, z)


@handles("sqrt")
def square_root(z: Tensor) -> ComplexPair:
    """The principal square root."""
    return power(z, 0.5)


@handles("pow")
def power(z: Tensor, exponent: Any) -> ComplexPair:
    """z to a real power."""
    if is_complex(exponent):
        raise NoRealFormError("pow with a complex exponent")
    if not isinstance(exponent, Tensor) and exponent == 2:
        return square(z)
    return polar(magnitude(z) ** exponent, phase(z) * exponent)


def _squared_magnitude(z: ComplexPair) -> Tensor:
    return z.re * z.re + z.im * z.im


def _scaled(value: Any, factor: Any) -> Any:
    if isinstance(value, Tensor) and (is_complex(value) or is_complex(factor)):
        return multiply(value, factor)
    return value * factor


class _Term(NamedTuple):
    """One term of an expanded product: a part of each operand, times i to some power."""

    power_of_i: int
    factors: tuple[Any, ...]


def _product(function: Callable[..., Tensor], *operands: Any) -> ComplexPair:
    """Expands a function that is linear in each operand, as in (a + bi)(c + di) = (ac - bd) + (ad + bc)i."""
    terms = [_Term(0, ())]
    for operand in operands:
        re, im = parts(operand)
        longer_terms = []
        for term in terms:
            longer_terms.append(_Term(term.power_of_i, (*term.factors, re)))
            if im is not None:
                longer_terms.append(_Term(term.power_of_i + 1, (*term.factors, im)))
        terms = longer_terms

    # The powers of i go 1, i, -1, -i. In their order, each sum starts with a positive term.
    sums: dict[str, Tensor] = {}
    for term in sorted(terms, key=lambda term: term.power_of_i):
        value = function(*term.factors)
        part = "im" if term.power_of_i % 2 else "re"
        is_positive = term.power_of_i % 4 < 2
        if part not in sums:
            sums[part] = value
        elif is_positive:
            sums[part] = sums[part] + value
        else:
            sums[part] = sums[part] - value
    return pair(sums["re"], sums["im"])
