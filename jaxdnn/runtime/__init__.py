"""Compiles, caches and calls kernels."""
