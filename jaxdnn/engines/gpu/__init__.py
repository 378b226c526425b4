"""Solvers for GPUs."""
