"""Dims are always N, C, spatial. An order lists their positions from slowest to fastest."""

import enum
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

from jaxdnn.graph.enums import as_member
from jaxdnn.graph.errors import GraphError
from jaxdnn.problems.tensor import packed_strides

Order = tuple[int, ...]
ArrayT = TypeVar("ArrayT", bound=Any)

# A large graph has few distinct shapes.
strides_in_order = functools.lru_cache(maxsize=1024)(packed_strides)


class TensorLayout(enum.Enum):
    NCL = (0, 1, 2)
    NLC = (0, 2, 1)
    NCHW = (0, 1, 2, 3)
    NHWC = (0, 2, 3, 1)
    NCDHW = (0, 1, 2, 3, 4)
    NDHWC = (0, 2, 3, 4, 1)


def generate_strides(dim: Sequence[int], layout: TensorLayout | str | None = None) -> list[int]:
    """The strides of a packed tensor: in `layout`, or else in the order of `dim`."""
    if layout is None:
        return list(strides_in_order(tuple(dim), tuple(range(len(dim)))))
    layout = as_member(TensorLayout, layout)
    if len(layout.value) != len(dim):
        raise GraphError(f"{layout.name} is for {len(layout.value)} dims, not dim {list(dim)}.")
    return list(strides_in_order(tuple(dim), layout.value))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@functools.lru_cache(maxsize=1024)
def memory_order(dim: tuple[int, ...], stride: tuple[int, ...]) -> Order:
    order = sorted(range(len(stride)), key=lambda axis: -stride[axis])
    # A single channel ties with the fastest spatial axis, and yet was meant to come after it.
    if len(stride) > 2 and stride[0] == max(stride) > stride[1] == min(stride):
        single_channel = dim[1] == 1 and max(dim[2:]) > 1
        if single_channel or max(stride[2:]) > stride[1]:
            order = [axis for axis in order if axis != 1] + [1]
    return tuple(order)


def without_ones(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(extent for extent in shape if extent != 1)


def reorder(array: ArrayT, order: Order, new_order: Order) -> ArrayT:
    """Puts the array's axes in `new_order`, which may add leading dims as broadcasting does.

    Moving only axes of size 1 is a reshape, which costs nothing and which the fuser sees through.
    """
    if order == new_order:
        return array
    added = len(new_order) - len(order)
    sources = [order.index(axis - added) if axis >= added else None for axis in new_order]
    shape = tuple(1 if source is None else array.shape[source] for source in sources)
    permutation = [source for source in sources if source is not None]
    moved = [source for source in permutation if array.shape[source] != 1]
    if moved != sorted(moved):
        array = array.transpose(permutation)
    return array.reshape(shape)
