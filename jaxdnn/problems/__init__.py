"""Frozen descriptions of work, shared by the primitives, the fuser and the solvers."""
