"""Solvers for the CPU kernels in csrc/cpu."""
