"""The CPU kernels outside XLA: in AVX-512's shapes under AddressSanitizer, and on NEON."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from jaxdnn.engines.cpu.plan import CpuPlan
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.runtime import cpu_launcher
from jaxdnn.runtime.cpu_call import InstructionSet
from jaxdnn.testing import conv_reference, error_bound, random_operands, relative_error
from tests.cpu_cases import (
    F32,
    LAYERS,
    channels_first,
    fragmented_plans,
    plans_for,
    random_problem,
    special_problem,
)

ROOT = Path(__file__).parents[1]


class Build(NamedTuple):
    isa: InstructionSet
    compiler: str
    flags: str
    emulator: tuple[str, ...] = ()


BUILDS = [
    Build(
        InstructionSet("sanitized", 16, 32), "c++", "-O0 -fsanitize=address -DJAXDNN_EMULATE_AVX512"
    ),
    Build(InstructionSet("neon", 4, 32), "aarch64-linux-gnu-g++", "-O0 -static", ("qemu-aarch64",)),
]


def problems():
    for i, conv in enumerate(LAYERS.values()):
        for j, role in enumerate(Role):
            yield ConvProblem(role, channels_first(conv) if (i + j) % 3 == 0 else conv, F32, F32)
    for seed in range(100, 118):
        yield random_problem(seed)
        yield special_problem(seed)


def launch_in(driver, call, *operands):
    def length(count):
        return np.int64(count).tobytes()

    blobs = [cpu_launcher.encode_plan(call).tobytes(), b"", b""]
    for i, (array, buffer) in enumerate(zip(operands, call.operands, strict=True)):
        blobs[1 + i] = array.transpose(buffer.order or range(array.ndim)).tobytes()
    shape, dtype, order = call.result
    driver.stdin.write(b"".join(length(len(blob)) + blob for blob in blobs))
    driver.stdin.write(length(call.result.nbytes))
    driver.stdin.flush()
    result = driver.stdout.read(call.result.nbytes)
    assert len(result) == call.result.nbytes, f"the driver died in {call}"
    order = order or range(len(shape))
    return (
        np.frombuffer(result, dtype).reshape([shape[i] for i in order]).transpose(np.argsort(order))
    )


@pytest.mark.parametrize("build", BUILDS, ids=lambda build: build.isa.name)
def test_kernels(build, tmp_path, monkeypatch):
    for tool in (build.compiler, *build.emulator):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    program, name = tmp_path / "driver", build.isa.name
    flags = ["-std=c++17", "-Wno-psabi", "-DJAXDNN_INSTRUCTION_SET=baseline", *build.flags.split()]
    source = ROOT / "tests/cpu_driver.cc"
    subprocess.run([build.compiler, *flags, "-I", ROOT, source, "-o", program], check=True)
    monkeypatch.setitem(cpu_launcher.INSTRUCTION_SETS, name, build.isa)
    monkeypatch.setenv("JAXDNN_CPU_ISA", name)
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # which needs ptrace

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*build.emulator, program], **pipes) as driver:
        monkeypatch.setattr(cpu_launcher, "launch", lambda *args: launch_in(driver, *args))
        for i, problem in enumerate(problems()):
            operands = random_operands(problem)
            expected = conv_reference(problem.conv, problem.role, *operands)
            for plan in fragmented_plans(problem, monkeypatch) if i % 2 else plans_for(problem):
                [result] = CpuPlan.run(plan, *operands)
                error = relative_error(result, expected)
                assert error < error_bound(problem.out_dtype), (problem, plan.config)
    assert driver.returncode == 0
