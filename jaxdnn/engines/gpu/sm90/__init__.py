"""The dense solver for Hopper, on wgmma and the copy engine."""
