"""Pointwise work and per-channel sums, with neither a convolution nor a window beside them."""

import dataclasses

from jaxdnn.problems.pointwise import Program
from jaxdnn.problems.tensor import Activation


@dataclasses.dataclass(frozen=True)
class MapProblem:
    """The program has no anchor. A plan takes its inputs, and returns its outputs and sums."""

    tensor: Activation
    program: Program
    # XLA most likely holds the arrays with channels first, though `tensor` lists them otherwise.
    lies_in_planes: bool = False

    @property
    def is_planar(self) -> bool:
        return self.lies_in_planes or self.tensor.is_planar

    @property
    def bytes_moved(self) -> int:
        return self.program.bytes_read(self.tensor) + self.program.bytes_written(self.tensor)

    @property
    def label(self) -> str:
        """Tells the work in `explain` and in profiles. It is a valid identifier."""
        tensor, program = self.tensor, self.program
        pixels = "x".join(map(str, (tensor.batch, *tensor.size)))
        counts = f"in{len(program.inputs)}_out{len(program.outputs)}_sum{len(program.sums)}"
        return f"map_{pixels}_c{tensor.channels}_{counts}"
