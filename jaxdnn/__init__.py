"""Convolution, batchnorm and fused kernels for JAX."""
