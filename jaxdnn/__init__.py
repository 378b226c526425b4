"""Convolution, batchnorm and fused kernels for JAX."""

from jaxdnn.engines.choice import UnsupportedError as UnsupportedError
from jaxdnn.ops.conv_drop_in import conv_general_dilated as conv_general_dilated
from jaxdnn.ops.conv_drop_in import conv_transpose as conv_transpose
