"""Implements arithmetic on complex tensors with real operations on their real and imaginary parts.

An operand may be a `ComplexPair`, a real or complex tensor, or a number. Parameters such as `other` and `abs` keep
PyTorch's names, because a model may pass them by keyword.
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
    """Return the absolute value of the complex tensor `z`, as a real tensor."""
    return _squared_magnitude(lift(z)).sqrt()


@handles("angle")
def phase(z: Tensor) -> Tensor:
    """Return the angle of the complex tensor `z` from the positive real axis, as a real tensor."""
    z = lift(z)
    return atan2(z.im, z.re)


@handles("atan2 arctan2")
def atan2(y: Tensor, other: Tensor) -> Tensor:
    """Return `atan2(y, other)`, built from operators that give +pi on the negative real axis after export.

    The exporter's own translation gives -pi there. That matters because the first and last bins of a real signal's
    spectrum lie on the real axis.
    """
    x = other
    angle = torch.atan(y / x)
    is_unfused = x < 0
    half_turned = torch.where(y < 0, angle - math.pi, angle + math.pi)
    angle = torch.where(is_unfused, half_turned, angle)
    return torch.where(x == 0, torch.sign(y) * (math.pi / 2), angle)


@handles("polar")
def polar(abs: Tensor, angle: Tensor) -> ComplexPair:
    """Return the complex tensor with magnitude `abs` and phase `angle`."""
    return pair(abs * angle.cos(), abs * angle.sin())


@handles("conj conj_physical")
def conjugate(z: Tensor) -> ComplexPair:
    """Return the complex conjugate of `z`."""
    z = lift(z)
    return pair(z.re, -z.im)


@handles("neg negative")
def negate(z: Tensor) -> ComplexPair:
    """Return `-z` for a complex tensor."""
    z = lift(z)
    return pair(-z.re, -z.im)


@handles("add radd")
def add(a: Any, other: Any, *, alpha: Any = 1) -> ComplexPair:
    """Return the complex sum `a + alpha * other`."""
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
        im = im + torch.zeros_like(re)  # broadcast to the shape of the sum, as one operand added no tensor here
    return pair(re, im)


@handles("sub subtract")
def subtract(a: Any, other: Any, *, alpha: Any = 1) -> ComplexPair:
    """Return the complex difference `a - alpha * other`."""
    return add(a, other, alpha=-alpha)


@handles("rsub")
def subtract_from(a: Any, other: Any) -> ComplexPair:
    """Return the complex difference `other - a`."""
    return subtract(other, a)


@handles("mul multiply rmul")
def multiply(a: Any, other: Any) -> ComplexPair:
    """Return the element-wise complex product `a * other`."""
    return _product(mul, a, other)


@handles("matmul mm bmm")
def multiply_matrices(a: Tensor, other: Tensor) -> ComplexPair:
    """Return the complex matrix product `a @ other`."""
    return _product(matmul, a, other)


@handles("einsum")
def einsum(equation: str, *operands: Any) -> ComplexPair:
    """Implement `torch.einsum` for any number of operands, of which at least one is complex."""
    if len(operands) == 1 and not isinstance(operands[0], Tensor):  # the operands were passed as one list
        operands = tuple(operands[0])
    return _product(functools.partial(torch.einsum, equation), *operands)


@handles("div divide truediv true_divide")
def divide(a: Any, other: Any, *, rounding_mode: None = None) -> ComplexPair:
    """Return the complex quotient `a / other`.

    For a complex divisor, both operands are first multiplied by its conjugate, which makes the divisor real.
    """
    if isinstance(other, complex):
        return multiply(a, 1 / other)
    if is_complex(other):
        a = multiply(a, conjugate(other))
        other = _squared_magnitude(lift(other))
    re, im = parts(a)
    return pair(re / other, im / other)


@handles("rdiv rtruediv")
def divide_into(a: Any, other: Any) -> ComplexPair:
    """Return the complex quotient `other / a`."""
    return divide(other, a)


@handles("reciprocal")
def reciprocal(z: Tensor) -> ComplexPair:
    """Return `1 / z` for a complex tensor."""
    return divide(1, z)


@handles("sgn")
def direction(z: Tensor) -> ComplexPair:
    """Return `z / |z|` for a complex tensor, with 0 wherever `z` is 0."""
    size = magnitude(z)
    return divide(z, torch.where(size == 0, torch.ones_like(size), size))


@handles("exp")
def exponential(z: Tensor) -> ComplexPair:
    """Return e to the power of the complex tensor `z`."""
    z = lift(z)
    return polar(z.re.exp(), z.im)


@handles("log")
def logarithm(z: Tensor) -> ComplexPair:
    """Return the principal value of the natural logarithm of the complex tensor `z`."""
    return pair(magnitude(z).log(), phase(z))


@handles("square")
def square(z: Tensor) -> ComplexPair:
    """Return `z * z` for a complex tensor."""
    return multiply(z, z)


@handles("sqrt")
def square_root(z: Tensor) -> ComplexPair:
    """Return the principal square root of the complex tensor `z`."""
    return power(z, 0.5)


@handles("pow")
def power(z: Tensor, exponent: Any) -> ComplexPair:
    """Return the complex tensor `z` to a real power, or raise `NoRealFormError` if `exponent` is complex."""
    if is_complex(exponent):
        raise NoRealFormError("pow with a complex exponent")
    if not isinstance(exponent, Tensor) and exponent == 2:
        return square(z)
    return polar(magnitude(z) ** exponent, phase(z) * exponent)


def _squared_magnitude(z: ComplexPair) -> Tensor:
    return z.re * z.re + z.im * z.im


def _scaled(value: Any, factor: Any) -> Any:
    """Return `value * factor`, where `value` is a tensor or a number and either may be complex."""
    if isinstance(value, Tensor) and (is_complex(value) or is_complex(factor)):
        return multiply(value, factor)
    return value * factor


class _Term(NamedTuple):
    """One term of an expanded complex product: the real or the imaginary part of each operand, times a power of i."""

    power_of_i: int
    factors: tuple[Any, ...]


def _product(function: Callable[..., Tensor], *operands: Any) -> ComplexPair:
    """Apply a real product `function`, such as `mul` or `matmul`, to complex operands, and return the complex result.

    `function` must be linear in each operand. It is called on every combination of real and imaginary parts, as in (a +
    bi)(c + di) = (ac - bd) + (ad + bc)i.
    """
    terms = [_Term(0, ())]
    for operand in operands:
        re, im = parts(operand)
        longer_terms = []
        for term in terms:
            longer_terms.append(_Term(term.power_of_i, (*term.factors, re)))
            if im is not None:
                longer_terms.append(_Term(term.power_of_i + 1, (*term.factors, im)))
        terms = longer_terms

    # The powers of i cycle through 1, i, -1, -i. Sorting by power makes each sum start with a positive term.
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
