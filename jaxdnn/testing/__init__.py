"""References in float64 NumPy, and the error that jaxdnn's results stay within."""

from jaxdnn.testing.accuracy import error_bound as error_bound
from jaxdnn.testing.accuracy import relative_error as relative_error
from jaxdnn.testing.conv import conv_reference as conv_reference
from jaxdnn.testing.conv import random_operands as random_operands
from jaxdnn.testing.graph import graph_reference as graph_reference
from jaxdnn.testing.graph import random_variant_pack as random_variant_pack
from jaxdnn.testing.graph_tolerances import max_across_nodes as max_across_nodes
from jaxdnn.testing.graph_tolerances import output_op_tolerance as output_op_tolerance
