"""Measures the rounding noise of a PyTorch model: how far its results move when every operation rounds differently.

On all-zero inputs a model may divide one rounding error by another, and then no export can reproduce the result. The
measured noise sets how much error an exported file is allowed.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Tensors = Mapping[str, Tensor]

_DRAWS = 2  # the number of randomly rounded runs; more would give a better estimate, but each costs a run of the model
_SAFETY_FACTOR = 16  # a real kernel rounds many times in a long sum, but a perturbed run changes its result only once
_ORDERING = {torch.ops.aten.topk.default, torch.ops.aten.sort.default, torch.ops.aten.sort.stable}  # argsort calls sort


def margins(run: Callable[[], Tensors], exact: Tensors) -> dict[str, float]:
    """Return the absolute error to allow for each result of `run`, measured by rerunning it with random rounding.

    `exact` holds the results of a normal run. A result is left out if rounding changes its shape, any of its integer or
    boolean values, or which of its elements are finite.
    """
    found = dict.fromkeys(exact, 0.0)
    for seed in range(_DRAWS):
        try:
            with _RandomRounding(seed):
                perturbed = run()
        except Exception:  # such as an assertion that two results are equal
            continue
        for name in list(found):
            distance = _distance(exact[name], perturbed.get(name))
            if distance is None:
                del found[name]
            else:
                found[name] = max(found[name], _SAFETY_FACTOR * distance)
    return found


def tied(run: Callable[[], Tensors], exact: Tensors) -> set[str]:
    """Return the names of the results of `run` that depend on how a sort or a top-k breaks its ties."""
    found = set()
    for seed in range(_DRAWS):
        with contextlib.suppress(Exception), _OtherTies(seed):
            other = run()
            found |= {name for name in exact if _distance(exact[name], other.get(name)) is None}
    return found


def max_abs(tensor: Tensor) -> float:
    """Return the largest absolute value among the finite elements of `tensor`, or 0 if it has none."""
    finite = tensor[tensor.isfinite()]
    return float(finite.abs().max()) if finite.numel() else 0.0


def _distance(exact: Tensor, perturbed: Tensor | None) -> float | None:
    """Return the max absolute difference between a result and its perturbed version, or None if not comparable.

    They are not comparable if the perturbed result is missing, or differs in shape, in non-float values, or in which
    elements are finite.
    """
    if perturbed is None or perturbed.shape != exact.shape:
        return None
    if not exact.is_floating_point():
        return 0.0 if torch.equal(exact, perturbed) else None
    if not torch.equal(exact.isfinite(), perturbed.isfinite()):
        return None
    return max_abs(exact - perturbed)


class _OtherTies(TorchDispatchMode):
    """A torch dispatch mode that breaks the ties of a sort or a top-k in another way, as a correct runtime may."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)
        self._is_first_draw = seed == 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ORDERING and args[0].dim() and not kwargs.get("stable"):
            return self._with_other_ties(func, args, kwargs)
        return func(*args, **kwargs)

    def _with_other_ties(self, func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
        """Call a sort or a top-k on the elements in another order, and return the values and their original indices."""
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        tensor, axis = args[0], named.get("dim", -1)
        size = tensor.shape[axis]
        # Reversal changes even a tie of two elements, which a random order keeps half of the time.
        order = torch.arange(size).flip(0) if self._is_first_draw else torch.randperm(size, generator=self._random)
        order = order.to(tensor.device)
        values, indices = func(tensor.index_select(axis, order), *args[1:], **kwargs)
        return values, order[indices]


class _RandomRounding(_OtherTies):
    """A torch dispatch mode that also moves each float result by about one ULP at random.

    This imitates the ways in which a correct runtime may differ from PyTorch.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.is_view or func._schema.is_mutable:  # a perturbed copy would not share memory with the input
            return result
        return tree_map_only(Tensor, self._rounded, result)

    def _rounded(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` in which each fractional float is moved up or down by about one ULP at random."""
        if tensor.is_complex():
            return torch.view_as_complex(self._rounded(torch.view_as_real(tensor.resolve_conj())))
        if not tensor.is_floating_point():
            return tensor
        direction = self._draw(tensor).sign()
        perturbed = tensor * (1 + torch.finfo(tensor.dtype).eps * direction)
        perturbed = torch.where(tensor == tensor.round(), tensor, perturbed)  # whole numbers may be sizes
        perturbed = torch.where(tensor == 0, 0 * direction, perturbed)  # a zero's sign changes its phase
        return torch.empty_like(tensor).copy_(perturbed)  # keeps the strides, which a later view may need

    def _draw(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random).to(like)
