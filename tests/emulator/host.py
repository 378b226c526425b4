"""Compiles a GPU call's source for the host, and runs it on NumPy arrays."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from jaxdnn.engines.device import device_named
from jaxdnn.runtime import compiler, disk_cache
from jaxdnn.runtime.gpu_call import Access

FOLDER = Path(__file__).parent
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-nostdinc++", "-ffp-contract=off")
KERNEL_FLAGS = ("-O0", "-fno-strict-aliasing", "-fvisibility=hidden", "-nostartfiles")
ALIGNMENT = 256
GUARD_BYTES = 16 * 1024
POISON = 0xFF  # a NaN in every floating-point type

_one_grid_at_a_time = threading.Lock()


class KernelFault(AssertionError):
    """A kernel did what would be an error, or undefined, on a GPU."""


def _headers_of(source):
    """Only what is included counts towards the cache key, so other edits cost no recompile."""
    names = re.findall(r'#include "(.+)"', source)
    texts = [compiler.headers()[name] for name in names]
    return [*texts, *(nested for text in texts for nested in _headers_of(text))]


def _build(source, flags, mode=ctypes.RTLD_LOCAL):
    command = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *flags]
    key = hashlib.sha256(repr((source, _headers_of(source), command)).encode()).hexdigest()
    path = disk_cache.folder() / "emulator" / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            command += [f"-I{compiler.KERNEL_FOLDER}", "-xc++", "-", "-o", str(draft)]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(f"The host compiler failed:\n{done.stderr[:6000]}\n{source}")
            draft.replace(path)
    return ctypes.CDLL(str(path), mode)


@functools.cache
def _scheduler():
    # A fortified longjmp refuses to change stacks.
    flags = ("-O1", "-U_FORTIFY_SOURCE")
    source = "".join((FOLDER / name).read_text() for name in ("scheduler.cc", "wave.h"))
    library = _build(source, flags, ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library


@functools.cache
def compile_for_host(call):
    _scheduler()
    entries = [
        f'extern "C" __global__ void entry{i}(const Buffers* at) {{ {launch.kernel}(*at); }}'
        for i, launch in enumerate(call.launches)
    ]
    source = "\n".join([(FOLDER / "device.h").read_text(), call.source, *entries])
    card = device_named(call.arch)
    units = ("mfma" if card.wave_size == 64 else "wmma") if card.untried_matrix_flops else "mma"
    return _build(source, (*KERNEL_FLAGS, f"-DEMULATED_{units}"))


class _Allocation:
    """A poisoned buffer between two guard zones. `array` has the buffer's order in memory."""

    def __init__(self, buffer):
        memory = np.full(buffer.nbytes + 2 * GUARD_BYTES + ALIGNMENT, POISON, np.uint8)
        start = GUARD_BYTES + -memory.ctypes.data % ALIGNMENT
        before, self.data, after = np.split(memory, [start, start + buffer.nbytes])
        self.guards = (before, after)
        self.address = memory.ctypes.data + start
        stored = self.data.view(buffer.dtype).reshape([buffer.shape[i] for i in buffer.order])
        self.array = stored.transpose(np.argsort(buffer.order))


def run_on_host(call, operands):
    """The call's results, as `launcher.launch` would give them."""
    library = compile_for_host(call)
    memory = [(buffer, _Allocation(buffer)) for buffer in call.buffers]
    inputs = [allocation for buffer, allocation in memory if buffer.access is Access.OPERAND]
    for allocation, operand in zip(inputs, map(np.asarray, operands), strict=True):
        expected = allocation.array
        if (operand.shape, operand.dtype) != (expected.shape, expected.dtype):
            raise KernelFault(
                f"{call.launches[0].kernel} takes {expected.dtype}{expected.shape}, "
                f"but was given {operand.dtype}{operand.shape}"
            )
        allocation.array[...] = operand
    originals = [allocation.data.copy() for allocation in inputs]

    wave_size = device_named(call.arch).wave_size
    pointers = ctypes.c_void_p * (len(memory) + 1)
    starts = pointers(*(each.address for _, each in memory))
    ends = pointers(*(each.address + buffer.nbytes for buffer, each in memory))
    for i, launch in enumerate(call.launches):
        if not (0 < launch.blocks < 2**31 and 0 < launch.threads <= 1024):
            raise KernelFault(f"No GPU accepts {launch}")
        grid = (launch.blocks, launch.threads, launch.shared_bytes, library.shared_memory_bounds)
        with _one_grid_at_a_time:
            fault = _scheduler().run_grid(library[f"entry{i}"], starts, ends, *grid, wave_size)
        if fault:
            raise KernelFault(f"{launch.kernel}: {fault.decode()}")
        for number, (_, allocation) in enumerate(memory):
            if any((guard != POISON).any() for guard in allocation.guards):
                raise KernelFault(f"{launch.kernel} wrote outside buffer {number}")
        if not all(map(np.array_equal, originals, (each.data for each in inputs))):
            raise KernelFault(f"{launch.kernel} wrote to an operand")
    return [each.array.copy() for buffer, each in memory if buffer.access is Access.RESULT]
