"""`python -m jaxdnn`."""
