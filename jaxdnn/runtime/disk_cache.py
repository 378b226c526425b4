"""Compiled kernels on disk. Whatever goes wrong with the cache costs only a recompile."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("JAXDNN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jaxdnn"


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def read(key: str) -> bytes | None:
    try:
        stored = (folder() / "kernels" / key).read_bytes()
    except OSError:
        return None
    digest, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if digest == _digest(key, data) else None


def write(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        kernels = folder() / "kernels"
        kernels.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Renamed into place, so that another process never reads half a file.
        with tempfile.TemporaryDirectory(dir=kernels) as scratch:
            draft = Path(scratch, key)
            draft.write_bytes(_digest(key, data) + data)
            draft.replace(kernels / key)
