"""Detects a NaN inside a PyTorch model, which a later comparison or ArgMax would hide from the outputs."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only


def occur_in(run: Callable[[], object]) -> bool:
    """Call `run`, and return True if any PyTorch operation gives a NaN before it returns or raises."""
    with _NanWatch() as watch, contextlib.suppress(Exception):
        run()
    return bool(watch.has_seen_nan)


class _NanWatch(TorchDispatchMode):
    """A torch dispatch mode that records whether any operation gave a NaN."""

    has_seen_nan = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # These may return memory that nothing has written to yet.
        is_unwritten = func.is_view or "empty" in func.name()
        if not (is_unwritten or self.has_seen_nan):
            self.has_seen_nan = tree_any_only(Tensor, lambda tensor: bool(tensor.isnan().any()), result)
        return result
