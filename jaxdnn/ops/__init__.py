"""JAX primitives and the drop-in functions that bind them."""
