"""How error is measured, and how much of it is allowed."""

import math

import numpy as np
from jax.typing import ArrayLike, DTypeLike

_BOUNDS = {"float64": 1e-12, "float32": 3e-6, "float16": 1e-3, "bfloat16": 6e-3}
_TF32_BOUND = 1e-3


def widen(array: ArrayLike) -> np.ndarray:
    """As float64, or as complex128 if it is complex."""
    return np.asarray(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The L2 norm of the difference over that of `expected`.

    It is infinite unless both have the same NaNs and infinities in the same places.
    """
    got, wanted = widen(actual), widen(expected)
    if got.shape != wanted.shape:
        raise ValueError(f"Expected an array of shape {wanted.shape}, got {got.shape}.")
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    difference = float(np.linalg.norm(got[finite] - wanted[finite]))
    norm = float(np.linalg.norm(wanted[finite]))
    if norm == 0:
        return math.inf if difference else 0.0
    return difference / norm


def error_bound(*dtypes: DTypeLike, allow_tf32: bool = False) -> float:
    """The `relative_error` allowed to work that rounds to each of these types."""
    names = [np.dtype(dtype).name for dtype in dtypes]
    if not names or not set(names) <= _BOUNDS.keys():
        raise ValueError(f"There are bounds for {', '.join(_BOUNDS)}, got {names}.")
    tf32 = _TF32_BOUND if allow_tf32 and "float32" in names else 0.0
    return max(tf32, *(_BOUNDS[name] for name in names))
