"""What a node kind is made of. Its fields give it accessors, keywords and both stored forms."""

import dataclasses
import enum
from typing import Any

import numpy as np

from jaxdnn.graph.enums import as_member
from jaxdnn.graph.settings import as_float32, as_int64, as_int64s
from jaxdnn.graph.tensor import TensorAttributes


@dataclasses.dataclass(frozen=True)
class Port:
    """A tensor that a node reads or writes, or with `many` a list of them."""

    name: str
    is_output: bool = False
    optional: bool = False
    many: bool = False

    @property
    def default(self) -> Any:
        return () if self.many else None

    @property
    def key(self) -> str:
        return f"{self.name}_tensor_uid"

    @property
    def section(self) -> str:
        return "outputs" if self.is_output else "inputs"

    def accept(self, value: Any) -> Any:
        if self.many:
            return tuple(map(self._as_tensor, value or ()))
        return None if value is None else self._as_tensor(value)

    def _as_tensor(self, value: Any) -> TensorAttributes:
        if isinstance(value, TensorAttributes):
            return value
        if isinstance(value, int | float | np.generic) and not self.is_output:
            return TensorAttributes(value)
        raise TypeError(
            f"{self.name} must be a graph tensor or a number, got {type(value).__name__}. "
            "Declare tensors with Graph.tensor(); their arrays go to execute()."
        )


@dataclasses.dataclass(frozen=True)
class Parameter:
    """`kind` is int, float, tuple (an integer for each spatial axis) or an enum."""

    name: str
    kind: type
    default: Any = None
    section: str = "parameters"  # of a node in JSON
    stored_as: str = ""

    @property
    def key(self) -> str:
        return self.stored_as or self.name

    def accept(self, value: Any) -> Any:
        if value is None:
            return self.default
        if issubclass(self.kind, enum.Enum):
            return as_member(self.kind, value)
        if self.kind is float:
            return as_float32(value, self.name)
        if self.kind is int or isinstance(value, int | np.integer):
            return as_int64(value, self.name)
        return as_int64s(value, self.name)


Field = Port | Parameter
