"""Writes a pointwise program's arithmetic as C++."""

import numpy as np

from jaxdnn.problems.pointwise import Op, Program

# Every value is a float. Names are those of `lax`'s primitives, where there is one.
TEMPLATES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "max": "max_or_nan({0}, {1})",
    "gt": "{0} > {1}",
    "select": "{0} != 0 ? {2} : {1}",
    "round_bfloat16": "rounded<Type::bfloat16>({0})",
    "round_float16": "rounded<Type::float16>({0})",
}


def _expression(op: Op) -> str:
    if op.name == "anchor":
        return "anchor"
    if op.name == "input":
        return f"in[{op.param}]"
    if op.name == "constant":
        bits = np.float32(float.fromhex(str(op.param))).view(np.uint32)
        return f"from_bits({bits:#x}u)"
    return TEMPLATES[op.name].format(*(f"v{arg}" for arg in op.args))


def statements(program: Program) -> list[str]:
    """The body of `apply(anchor, in, out, sum)`."""
    return [
        *(f"const float v{i} = {_expression(op)};" for i, op in enumerate(program.ops)),
        *(f"out[{i}] = v{output.value};" for i, output in enumerate(program.outputs)),
        *(f"sum[{i}] += v{value};" for i, value in enumerate(program.sums)),
    ]
