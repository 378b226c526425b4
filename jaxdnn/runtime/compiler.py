"""Turns kernel sources into binaries: on all cores, and only once thanks to the disk cache."""

import collections
import functools
import hashlib
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from jaxdnn.runtime import disk_cache, nvrtc

KERNEL_FOLDER = Path(__file__).parent.parent / "kernels"
_JOBS_KEPT = 2048

_jobs: collections.OrderedDict[tuple[str, str], Future[bytes]] = collections.OrderedDict()
_jobs_lock = threading.Lock()


@functools.cache
def headers() -> dict[str, str]:
    paths = sorted(KERNEL_FOLDER.rglob("*.cuh"))
    return {path.relative_to(KERNEL_FOLDER).as_posix(): path.read_text("utf-8") for path in paths}


@functools.cache
def _toolchain_digest() -> str:
    return hashlib.sha256(repr((headers(), nvrtc.OPTIONS, nvrtc.version())).encode()).hexdigest()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(32, os.cpu_count() or 1), "jaxdnn-compile")


def _read_or_compile(source: str, arch: str) -> bytes:
    key = hashlib.sha256(repr((source, arch, _toolchain_digest())).encode()).hexdigest()
    compiled = disk_cache.read(key)
    if compiled is None:
        compiled = nvrtc.compile_apart(source, headers(), arch)
        disk_cache.write(key, compiled)
    return compiled


def start(source: str, arch: str) -> Future[bytes]:
    """Compiles in the background, unless that is done or under way."""
    with _jobs_lock:
        job = _jobs.get((source, arch))
        if job is None or job.cancelled():
            job = _jobs[source, arch] = _pool().submit(_read_or_compile, source, arch)
        if len(_jobs) > _JOBS_KEPT:
            _jobs.popitem(last=False)
        return job


def binary(source: str, arch: str) -> bytes:
    job = start(source, arch)
    # What is needed now must not wait in the queue behind what may be needed later.
    return _read_or_compile(source, arch) if job.cancel() else job.result()
