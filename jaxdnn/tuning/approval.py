"""The record that a card's untried matrix units matched the plain kernels.

It is an empty file. Its name follows from the card's model, the kernels' sources and the compiler,
so a change to any of them asks for a new trial.
"""

import hashlib
from pathlib import Path

from jaxdnn.engines.device import Device
from jaxdnn.runtime import compiler
from jaxdnn.tuning import store


def _path(device: Device, model: str) -> Path:
    digest = compiler.toolchain_digest(compiler.toolchain(device.arch))
    return store.folder() / "approved" / hashlib.sha256(f"{model}\n{digest}".encode()).hexdigest()


def is_approved(device: Device) -> bool:
    model = store.device_model(device) if (store.folder() / "approved").is_dir() else None
    return model is not None and _path(device, model).is_file()


def record(device: Device, approved: bool) -> None:
    """The device is JAX's default one."""
    path = _path(device, str(store.device_model(device)))
    if approved:
        store.prepare()
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch()
    else:
        path.unlink(missing_ok=True)
