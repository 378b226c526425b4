"""Convolution, batchnorm and fused kernels for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

# These register the FFI targets, which a deserialised program needs without any call to jaxdnn.
importlib.import_module("jaxdnn.runtime.cpu_launcher")
importlib.import_module("jaxdnn.runtime.launcher")

# The rest loads at its first use, which keeps `import jaxdnn` quick and Flax optional.
if TYPE_CHECKING:
    from jaxdnn import compat as compat
    from jaxdnn import nn as nn
    from jaxdnn import testing as testing
    from jaxdnn.api import *  # noqa: F403
else:

    def _exports() -> dict[str, Any]:
        names = vars(importlib.import_module("jaxdnn.api"))
        return {name: value for name, value in names.items() if not name.startswith("_")}

    def __getattr__(name: str) -> Any:
        if name in ("compat", "nn", "testing"):
            return importlib.import_module(f"jaxdnn.{name}")
        if name == "__all__":
            return sorted(_exports())
        if not name.startswith("_"):
            globals().update(_exports())
        if name in globals():
            return globals()[name]
        raise AttributeError(f"module 'jaxdnn' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_exports()})
