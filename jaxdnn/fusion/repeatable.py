"""Takes over the matrix products and sums that are left, so that their bits repeat.

XLA picks its kernels for these by timing them, so two processes can add in different orders. A
convnet has a few small ones, in its classifier and its loss.
"""

import math
from collections.abc import Sequence

from jaxdnn.engines.choice import parse_engine
from jaxdnn.engines.device import Device
from jaxdnn.engines.solver import KERNEL_DTYPES, Problem
from jaxdnn.fusion.anchors import channels_last_axes, seconds
from jaxdnn.fusion.graph import FLOAT32, Kind, Node, View
from jaxdnn.fusion.kernels import Kernel
from jaxdnn.fusion.layout import activation_of
from jaxdnn.ops.conv import allows_tf32
from jaxdnn.problems.conv import Conv, ConvProblem, Role
from jaxdnn.problems.map import MapProblem
from jaxdnn.problems.pointwise import Program

Step = Kernel | Node

# Of the other kernels' time. Only the deterministic engine pays more than this to repeat itself.
_AFFORDABLE_SHARE = 0.02


def made_repeatable(steps: Sequence[Step], device: Device, engine: str | None) -> list[Step]:
    replacements: dict[int, list[Step]] = {}
    products = set()
    added = 0.0
    for position, step in enumerate(steps):
        node = step.results[0] if isinstance(step, Kernel) else step
        if isinstance(step, Kernel) and (step.problem or len(step.results) > 1):
            continue
        work = _sum(node) if node.kind is Kind.SUM else _product(node)
        if work is None or (cost := seconds(work[0], device, engine)) == math.inf:
            continue
        added += cost
        replacements[position] = [Kernel(work[0], engine, work[1], (node,), (), cost)]
        if node.kind is Kind.RESULT:
            products.add(node.args[0].node)
        elif isinstance(step, Kernel) and step.computed:
            replacements[position].insert(0, step._replace(results=(node.args[0].node,)))
    total = sum(step.cost for step in steps if isinstance(step, Kernel) and step.problem)
    if added > _AFFORDABLE_SHARE * total and parse_engine(engine).engine != "deterministic":
        return list(steps)
    replaced = (new for i, step in enumerate(steps) for new in replacements.get(i, [step]))
    return [step for step in replaced if isinstance(step, Kernel) or step not in products]


def _as_activation(view: View, pixels: Sequence[int], channel: int | None) -> View:
    """As (batch, *spatial, channels), with at least one spatial axis."""
    view = view.transposed([*pixels, *([] if channel is None else [channel])])
    shape = view.shape if channel is not None else (*view.shape, 1)
    added = max(0, 3 - len(shape))
    return view.moved(range(added, added + len(shape)), (1,) * added + shape)


def _sum(node: Node) -> tuple[Problem, tuple[View, ...]] | None:
    terms = node.args[0].node
    kept = [axis for axis in range(len(terms.shape)) if axis not in node.param]
    if len(kept) > 1 or 0 in terms.shape:
        return None
    operand = _as_activation(View.of(terms), node.param, kept[0] if kept else None)
    load = Program.load(terms.dtype)
    return MapProblem(activation_of(operand), Program(load.inputs, load.ops, (), (0,))), (operand,)


def _product(node: Node) -> tuple[Problem, tuple[View, ...]] | None:
    """A dense layer is a convolution with one tap, and so are its gradients."""
    if node.kind is not Kind.RESULT or node.name != "dot_general":
        return None
    source = node.args[0].node
    (lhs, rhs), params = source.args, source.param.eqn.params
    (lhs_summed, rhs_summed), (batch, _) = params["dimension_numbers"]
    lhs_free = [axis for axis in range(len(lhs.shape)) if axis not in lhs_summed]
    rhs_free = [axis for axis in range(len(rhs.shape)) if axis not in rhs_summed]
    precision = params["precision"]
    is_ordinary = (
        lhs.dtype == rhs.dtype and lhs.dtype in KERNEL_DTYPES and node.dtype in (lhs.dtype, FLOAT32)
    )
    is_ordinary &= precision is None or isinstance(precision, tuple)
    if batch or not is_ordinary or len(rhs_free) != 1 or 0 in (*lhs.shape, *rhs.shape):
        return None
    if len(lhs_free) == 1 and lhs_free[0] == len(lhs.shape) - 1:
        x = _as_activation(lhs, lhs_summed, lhs_free[0])
        role, operands = Role.WGRAD, (_as_activation(rhs, rhs_summed, rhs_free[0]), x)
    elif len(lhs_summed) == 1:
        x = _as_activation(lhs, lhs_free, lhs_summed[0])
        units = len(x.shape) - 2
        role, operands = Role.FPROP, (x, rhs.moved([units, units + 1], (1,) * units + rhs.shape))
    else:
        return None
    samples, *size, channels = x.shape
    rank, out_axis = len(size), rhs_free[0] if role is Role.FPROP else 1
    ones, axes = (1,) * rank, channels_last_axes(rank)
    conv = Conv(
        batch=samples,
        in_channels=channels,
        out_channels=rhs.shape[rhs_free[0]],
        in_size=tuple(size),
        filter_size=ones,
        stride=ones,
        dilation=ones,
        padding=((0, 0),) * rank,
        x_axes=axes,
        w_axes=(rank + out_axis, rank + 1 - out_axis, *range(rank)),
        y_axes=axes,
    )
    return ConvProblem(
        role, conv, lhs.dtype, node.dtype, allows_tf32(lhs.dtype, precision)
    ), operands
