"""Times jaxdnn beside its peers. See README.md in this folder."""
