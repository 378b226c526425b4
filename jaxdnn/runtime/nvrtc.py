"""Compiles CUDA source with NVRTC, which needs no GPU.

This file is also the program of a compiling process, so it imports neither jaxdnn nor JAX.
"""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=--verbose")


class CompileError(RuntimeError):
    """A kernel did not compile, which is a bug in jaxdnn."""


class Compiled(NamedTuple):
    binary: bytes
    log: str  # holds each kernel's registers and spills


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(
            "jaxdnn compiles its GPU kernels with NVRTC, which was not found. Install jaxdnn with "
            "the extra that matches JAX's CUDA plugin: `cuda12` or `cuda13`."
        ) from error
    return nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_library(), name)(*arguments)
    if status != 0:
        raise CompileError(f"{name} failed: {status!r}")
    return results[0] if len(results) == 1 else results


def _read(program: object, what: str) -> bytes:
    data = bytes(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, data)
    return data


def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion")))


def compile_cubin(source: str, headers: Mapping[str, str], arch: str) -> Compiled:
    texts = [text.encode() for text in headers.values()]
    names = [name.encode() for name in headers]
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", len(names), texts, names)
    try:
        # Hopper's own instructions need its architecture-specific target.
        target = "sm_90a" if arch == "sm_90" else arch
        options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={target}")]
        (status,) = _library().nvrtcCompileProgram(program, len(options), options)
        log = _read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        if status != 0:
            raise CompileError(f"NVRTC {version()} could not compile for {arch}:\n{log}\n{source}")
        return Compiled(_read(program, "CUBIN"), log)
    finally:
        _call("nvrtcDestroyProgram", program)


def compile_apart(source: str, headers: Mapping[str, str], arch: str) -> bytes:
    """Compiles in another process: within one, NVRTC's locks let only about four threads work."""
    child = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps((source, headers, arch)),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        capture_output=True,
        # Its own session, so that interrupting a notebook's cell does not fail a shared job.
        start_new_session=True,
    )
    if child.returncode != 0:
        raise CompileError(child.stderr.decode(errors="replace"))
    return child.stdout


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_cubin(*pickle.load(sys.stdin.buffer)).binary)
