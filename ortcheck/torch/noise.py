"""Measures how far rounding alone moves PyTorch's answers.

On silence a model may divide one rounding error by another, and no export could give the same result.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

Tensors = Mapping[str, Tensor]

_DRAWS = 2
_SAFETY_FACTOR = 16  # a long sum rounds many times, where a draw moves its result once
_ORDERING = {torch.ops.aten.topk, torch.ops.aten.sort, torch.ops.aten.argsort}


def margins(run: Callable[[], Tensors], exact: Tensors) -> dict[str, float]:
    """How far an export may be from each of the `exact` results of `run`.

    A result is left out if rounding changes its shape, its labels, or where it is finite.
    """
    found = dict.fromkeys(exact, 0.0)
    for seed in range(_DRAWS):
        try:
            with _OtherRounding(seed):
                moved = run()
        except Exception:  # such as an assertion that two results are equal
            continue
        for name in list(found):
            distance = _distance(exact[name], moved.get(name))
            if distance is None:
                del found[name]
            else:
                found[name] = max(found[name], _SAFETY_FACTOR * distance)
    return found


def peak(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    finite = tensor[tensor.isfinite()]
    return float(finite.abs().max()) if finite.numel() else 0.0


def _distance(exact: Tensor, moved: Tensor | None) -> float | None:
    if moved is None or moved.shape != exact.shape:
        return None
    if not exact.is_floating_point():
        return 0.0 if torch.equal(exact, moved) else None
    if not torch.equal(exact.isfinite(), moved.isfinite()):
        return None
    return peak(exact - moved)


class _OtherRounding(TorchDispatchMode):
    """Does at random what a runtime is free to do: round each result the other way, and break ties as it likes."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _ORDERING and args[0].is_floating_point():
            args = (args[0] + torch.finfo(args[0].dtype).tiny * self._draw(args[0]), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func.is_view or func._schema.is_mutable:  # a copy would no longer share its memory
            return result
        return tree_map_only(Tensor, self._rounded, result)

    def _rounded(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(self._rounded(torch.view_as_real(tensor.resolve_conj())))
        if not tensor.is_floating_point():
            return tensor
        direction = self._draw(tensor).sign()
        moved = tensor * (1 + torch.finfo(tensor.dtype).eps * direction)
        moved = torch.where(tensor == tensor.round(), tensor, moved)  # whole numbers may be sizes
        moved = torch.where(tensor == 0, 0 * direction, moved)  # the sign of a zero decides its phase
        return torch.empty_like(tensor).copy_(moved)  # in the original's layout, which a later view may rely on

    def _draw(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random).to(like)
