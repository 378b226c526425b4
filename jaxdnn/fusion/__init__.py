"""Turns a jaxpr into fused kernels, and leaves the rest to XLA.

api, primitive, linearize   `fuse`, and the primitive that carries a jaxpr to its lowering
reader, anchors, algebra    jaxpr -> `graph`
layout, groups              which values are activations, and which may share a kernel
planner, kernels, programs  which values are stored, and the problems that follow from that
emitter                     plan -> kernel calls and XLA's operations
"""
