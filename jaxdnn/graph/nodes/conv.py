"""The three convolution nodes. They differ only in which of x, w and y they write."""

import functools
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxdnn.engines.choice import parse_engine, refusal, solvers_for
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import KERNEL_DTYPES
from jaxdnn.graph.enums import ConvolutionMode, DataType
from jaxdnn.graph.errors import ErrorCode
from jaxdnn.graph.nodes.base import FLOAT32, Node, Obstacle, Options, Values
from jaxdnn.graph.nodes.fields import Parameter, Port
from jaxdnn.ops.conv import convolve
from jaxdnn.problems.conv import Conv, ConvProblem, Role

# Each vector, with its least value.
VECTORS = {"pre_padding": 0, "post_padding": 0, "stride": 1, "dilation": 1}
_PARAMETERS = (
    *(Parameter(name, tuple, ()) for name in VECTORS),
    Parameter(
        "convolution_mode",
        ConvolutionMode,
        ConvolutionMode.CROSS_CORRELATION,
        stored_as="conv_mode",
    ),
)
_LAYOUT_HINT = "Dims are N, C, H, W and K, C, R, S in every layout; the layout goes in the strides."


@functools.lru_cache(maxsize=1024)
def conv_obstacle(problem: ConvProblem, device: Device, engine: str | None) -> Obstacle | None:
    """What `choose` would find, in microseconds.

    Specialised GPU solvers search their tiles before they answer. The general one, which the
    registry has after them, does not, and speaks for them all.
    """
    request, reasons = parse_engine(engine), []
    for solver in reversed(solvers_for(problem)):
        if (reason := refusal(solver, problem, device, request)) is None:
            weakness = solver.weakness(problem, device)
            return Obstacle(weakness, is_refusal=False) if weakness else None
        reasons.append(f"{solver.name}: {reason}")
    return Obstacle("; ".join(reversed(reasons)))


class ConvAttributes(Node):
    """One integer in place of a vector holds for every spatial axis."""

    role: ClassVar[Role]
    xwy: ClassVar[tuple[str, str, str]]  # the ports that stand for x, w and y
    operands: ClassVar[tuple[str, str]]

    def set_padding(self, padding: Any) -> Self:
        return self.set_pre_padding(padding).set_post_padding(padding)

    def infer(self) -> None:
        first, second = self.operands
        rank = len(self.get(first).dim)
        if rank < 3:
            raise self.error(f"{self.describe(first)} needs N, C and a spatial dimension.")
        for port in self.xwy:
            if self.get(port).dim and len(self.get(port).dim) != rank:
                raise self.error(
                    f"{self.describe(first)} and {self.describe(port)} differ in rank."
                )
        self._check_parameters(rank - 2)
        (result,) = set(self.xwy) - {first, second}
        like = self.get(second if self.role is Role.WGRAD else first)
        self.settle(result, self._result_dim(), like.order)
        self.check_tensor(self.get(result))
        self._check_dims()

    def _check_parameters(self, count: int) -> None:
        for name, least in VECTORS.items():
            if isinstance(self.get(name), int):
                self.fill(name, (self.get(name),) * count)
            vector = list(self.get(name))
            if not vector:
                raise self.error(f"its {name} is not set.", ErrorCode.ATTRIBUTE_NOT_SET)
            if len(vector) != count:
                source = self.describe(self.operands[0])
                raise self.error(f"{name} is {vector}, but {source} has {count} spatial dims.")
            if min(vector) < least:
                raise self.error(f"{name} is {vector}, but each entry must be at least {least}.")
        if self.get("convolution_mode") is ConvolutionMode.NOT_SET:
            raise self.error("its convolution_mode is not set.", ErrorCode.ATTRIBUTE_NOT_SET)

    def _axes(self, first: str, second: str) -> list[tuple[int, ...]]:
        """For each spatial axis: the two ports' extents, all padding, stride and dilation."""
        padding = map(sum, zip(self.get("pre_padding"), self.get("post_padding"), strict=True))
        sizes = self.get(first).dim[2:], self.get(second).dim[2:]
        return list(zip(*sizes, padding, self.get("stride"), self.get("dilation"), strict=True))

    def _result_dim(self) -> list[int]:
        raise NotImplementedError

    def _forward_dim(self) -> list[int]:
        x, w, _ = self.xwy
        axes = self._axes(x, w)
        size = [(n + pad - d * (taps - 1) - 1) // s + 1 for n, taps, pad, s, d in axes]
        if min(size) < 1:
            raise self.error(
                f"the dilated filter {self.describe(w)} is larger than {self.describe(x)} with its "
                f"padding. {_LAYOUT_HINT}"
            )
        return [self.get(x).dim[0], self.get(w).dim[0], *size]

    def _check_dims(self) -> None:
        x, w, y = self.xwy
        channels, (filters, per_group) = self.get(x).dim[1], self.get(w).dim[:2]
        if channels % per_group:
            raise self.error(
                f"{self.describe(x)} has {channels} channels, which is no multiple of the "
                f"{per_group} that {self.describe(w)} takes per group. {_LAYOUT_HINT}"
            )
        if filters % (channels // per_group):
            raise self.error(
                f"{self.describe(x)} and {self.describe(w)} make {channels // per_group} groups, "
                f"which cannot share {filters} filters evenly. {_LAYOUT_HINT}"
            )
        if self.get(y).dim != (expected := self._forward_dim()):
            raise self.error(
                f"{self.describe(x)} convolved with {self.describe(w)} has dim {expected}, "
                f"which disagrees with {self.describe(y)}."
            )

    @property
    def conv(self) -> Conv:
        x, w, y = map(self.get, self.xwy)
        x_axes, w_axes, y_axes = (
            tuple(map(tensor.order.index, range(len(x.dim)))) for tensor in (x, w, y)
        )
        return Conv(
            batch=x.dim[0],
            in_channels=x.dim[1],
            out_channels=w.dim[0],
            in_size=tuple(x.dim[2:]),
            filter_size=tuple(w.dim[2:]),
            stride=self.get("stride"),
            dilation=self.get("dilation"),
            padding=tuple(zip(self.get("pre_padding"), self.get("post_padding"), strict=True)),
            x_axes=x_axes,
            w_axes=w_axes,
            y_axes=y_axes,
            groups=x.dim[1] // w.dim[1],
            flip=self.get("convolution_mode") is ConvolutionMode.CONVOLUTION,
        )

    def _problem(self, options: Options) -> ConvProblem:
        """Operands of one 16-bit type stay so. Unlike ones meet in a type that holds both."""
        first, second = (self.get(port).dtype for port in self.operands)
        dtype = self.work_dtype
        if dtype == FLOAT32 and first == second and first in KERNEL_DTYPES:
            dtype = first
        elif self.get("compute_data_type") is DataType.INT32 and {first.kind, second.kind} <= {
            *"iu"
        }:
            dtype = np.dtype(np.int32)
        widen = dtype in KERNEL_DTYPES and self.outputs[0].dtype != dtype
        allow_tf32 = options.allow_tf32 and dtype == FLOAT32
        return ConvProblem(self.role, self.conv, dtype, FLOAT32 if widen else dtype, allow_tf32)

    def obstacle(self, device: Device, options: Options) -> Obstacle | None:
        return conv_obstacle(self._problem(options), device, options.engine)

    def lower(self, values: Values, options: Options) -> None:
        problem = self._problem(options)
        first, second = (
            jnp.asarray(values.read(self.get(p), problem.dtype)) for p in self.operands
        )
        result = convolve(problem, first, second, options.engine)
        values.write(self.outputs[0], result, self.outputs[0].order)


class ConvFpropAttributes(ConvAttributes):
    op = "conv_fprop"
    stem = "ConvolutionFprop"
    table = "ConvolutionFwdAttributes"
    fields = (Port("x"), Port("w"), Port("y", is_output=True), *_PARAMETERS)
    role = Role.FPROP
    xwy = ("x", "w", "y")
    operands = ("x", "w")

    def _result_dim(self) -> list[int]:
        return self._forward_dim()


class ConvDgradAttributes(ConvAttributes):
    op = "conv_dgrad"
    stem = "ConvolutionDgrad"
    table = "ConvolutionBwdAttributes"
    fields = (Port("dy"), Port("w"), Port("dx", is_output=True), *_PARAMETERS)
    role = Role.DGRAD
    xwy = ("dx", "w", "dy")
    operands = ("dy", "w")

    def _result_dim(self) -> list[int]:
        """Unless it is given: one group, and the smallest image that gives dy."""
        size = [
            s * (n - 1) + d * (taps - 1) + 1 - pad for n, taps, pad, s, d in self._axes("dy", "w")
        ]
        return self.get("dx").dim or [self.get("dy").dim[0], self.get("w").dim[1], *size]


class ConvWgradAttributes(ConvAttributes):
    op = "conv_wgrad"
    stem = "ConvolutionWgrad"
    table = "ConvolutionWrwAttributes"
    fields = (Port("x"), Port("dy"), Port("dw", is_output=True), *_PARAMETERS)
    role = Role.WGRAD
    xwy = ("x", "dw", "dy")
    operands = ("dy", "x")

    def _result_dim(self) -> list[int]:
        """Unless it is given: one group, and the filter size if only one fits."""
        if self.get("dw").dim:
            return self.get("dw").dim
        size = []
        for n, out, pad, s, d in self._axes("x", "dy"):
            reach = n + pad - s * (out - 1) - 1
            if reach < 0:
                raise self.error(
                    f"no filter turns {self.describe('x')} into {self.describe('dy')}. "
                    "The operands come as (dy, x)."
                )
            if reach >= d and reach % d + d < s:
                raise self.error(
                    f"with stride {s}, several filter sizes turn {self.describe('x')} into "
                    f"{self.describe('dy')}: call set_dim() on {self.get('dw').label}.",
                    ErrorCode.ATTRIBUTE_NOT_SET,
                )
            size.append(reach // d + 1)
        return [self.get("dy").dim[1], self.get("x").dim[1], *size]
