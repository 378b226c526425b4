"""References in float64 NumPy, and the error that jaxdnn's results stay within."""

from jaxdnn.testing.accuracy import error_bound as error_bound
from jaxdnn.testing.accuracy import relative_error as relative_error
from jaxdnn.testing.conv import conv_reference as conv_reference
from jaxdnn.testing.conv import random_operands as random_operands
