"""Engines and their solvers: which kernel runs a problem, and how."""
