"""The CPU kernels outside XLA: in AVX-512's shapes under AddressSanitizer, and on NEON."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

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
from tests.programs import assert_results
from tests.test_cpu_map_and_pool import (
    MAPS,
    POOLS,
    check_every_operation,
    map_case,
    plan_for,
    pool_case,
    random_map,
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
    for seed in range(100, 112):
        yield random_problem(seed)
        yield special_problem(seed)


def launch_in(driver, call, *operands):
    def numbers(*values):
        return np.array(values, np.int64).tobytes()

    def sized(blob):
        return numbers(len(blob)) + blob

    def read(buffer):
        blob = driver.stdout.read(buffer.nbytes)
        assert len(blob) == buffer.nbytes, f"the driver died in {call}"
        order = buffer.order or range(len(buffer.shape))
        array = np.frombuffer(blob, buffer.dtype).reshape([buffer.shape[i] for i in order])
        return array.transpose(np.argsort(order))

    if call.is_conditional and not operands[-1].any():
        return [operands[-2] if call.overwrites else np.zeros(*call.results[0][:2])]
    driver.stdin.write(sized(cpu_launcher.encode_plan(call).tobytes()) + numbers(len(operands)))
    for array, buffer in zip(operands, call.operands, strict=True):
        driver.stdin.write(sized(array.transpose(buffer.order or range(array.ndim)).tobytes()))
    driver.stdin.write(numbers(len(call.results), *(each.nbytes for each in call.results)))
    driver.stdin.flush()
    return [read(each) for each in call.results]


@pytest.mark.parametrize("build", BUILDS, ids=lambda build: build.isa.name)
def test_kernels(build, tmp_path, monkeypatch):
    for tool in (build.compiler, *build.emulator):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    empty = tmp_path / "empty.cc"
    empty.write_text("int main() {}")
    command = [build.compiler, *build.flags.split(), empty, "-o", tmp_path / "empty"]
    if subprocess.run(command, check=False).returncode:
        pytest.skip(f"needs the libraries for {build.compiler} {build.flags}")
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
                [result] = plan.run(*operands)
                error = relative_error(result, expected)
                assert error < error_bound(problem.out_dtype), (problem, plan.config)
        maps = [*MAPS[:2], *map(random_map, range(8))]
        for problem in (*maps, *POOLS[:-3]):
            operands, expected = map_case(problem) if problem in maps else pool_case(problem)
            assert_results((plan := plan_for(problem)).run(*operands), expected, plan)
        check_every_operation(lambda plan, operands: plan.run(*operands))
    assert driver.returncode == 0
