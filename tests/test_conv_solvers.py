"""One suite for every convolution solver in the registry, against the float64 reference."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jaxdnn.engines.choice import choose
from jaxdnn.engines.device import CPU, H100, Device, default_device
from jaxdnn.engines.registry import SOLVERS
from jaxdnn.ops.conv import convolve
from jaxdnn.problems.conv import ConvProblem, Role
from jaxdnn.runtime import compiler, nvrtc
from jaxdnn.testing import conv_reference, random_operands, relative_error
from tests.conv_cases import BF16, LAYERS, LONG_SUMS, NAN_CASES, RANDOM_CASES, Case, bound, layer
from tests.emulator import EMULATED_DEVICE, emulated_gpu

CONV_SOLVERS = [solver for solver in SOLVERS if solver.problem_type is ConvProblem]
HAS_GPU = default_device().is_gpu


class Backend(NamedTuple):
    """Where kernels run, and how many cases of each kind a solver gets there."""

    name: str
    device: Device
    most_flops: float
    layers: int
    random: int
    others: int

    @contextlib.contextmanager
    def active(self):
        if self.name == "gpu" and not HAS_GPU:
            pytest.skip("needs a GPU")
        with (
            jax.default_device(jax.devices("gpu" if self.name == "gpu" else "cpu")[0]),
            emulated_gpu() if self.name == "emulator" else contextlib.nullcontext(),
        ):
            yield

    def problems(self, solver, case):
        problems = map(case.problem, Role) if case.conv.flops <= self.most_flops else []
        return [each for each in problems if solver.refusal(each, self.device) is None]

    def cases(self, solver, cases, count):
        return [case for case in cases if self.problems(solver, case)][:count]


ON_CPU = Backend("cpu", CPU, 1e9, layers=99, random=100, others=8)
ON_EMULATOR = Backend("emulator", EMULATED_DEVICE, 3e7, layers=6, random=8, others=2)
ON_GPU = Backend("gpu", default_device(), 1e10, layers=99, random=30, others=5)
NO_GPU = Backend("gpu", H100, 1e10, layers=1, random=0, others=1)
BACKENDS = [ON_CPU, ON_GPU] if HAS_GPU else [ON_CPU, ON_EMULATOR, NO_GPU]


def over_solvers(pick_cases, backends=BACKENDS):
    rows = [
        pytest.param(backend, solver, case, id=f"{backend.name}-{solver.name}-{case.name}")
        for backend in backends
        for solver in CONV_SOLVERS
        for case in pick_cases(backend, solver)
    ]
    return pytest.mark.parametrize(("backend", "solver", "case"), rows)


def first_of(*cases):
    return lambda backend, solver: backend.cases(solver, cases, backend.others)


def layers_and_random(backend, solver):
    layers = backend.cases(solver, LAYERS, backend.layers)
    return layers + backend.cases(solver, RANDOM_CASES, backend.random)


def check(backend, work, make_operands=random_operands):
    """Runs (problem, engine) pairs in one program, so that their kernels compile in parallel."""
    operands = [make_operands(problem) for problem, _ in work]

    def run_all(operands):
        return [
            convolve(p, *pair, engine) for (p, engine), pair in zip(work, operands, strict=True)
        ]

    with backend.active():
        lowered = jax.jit(run_all).lower(operands)
        program = lowered.compile()
        results, repeats = jax.device_get([program(operands), program(operands)])
    text = lowered.as_text()
    assert "stablehlo.convolution" not in text
    assert ("callback" if backend.name == "emulator" else "custom_call @jaxdnn") in text
    failures = []
    for (problem, engine), pair, result, repeat in zip(
        work, operands, results, repeats, strict=True
    ):
        assert result.dtype == problem.out_dtype
        error = relative_error(result, conv_reference(problem.conv, problem.role, *pair))
        repeated = result.tobytes() == repeat.tobytes()
        if not (error < bound(problem, backend.name == "gpu") and repeated):
            config = choose(problem, backend.device, engine).plan.config
            failures.append(f"{problem.label} [{config}]: {error=:.2e}, {repeated=}")
    assert not failures, "\n".join([*failures, repr(work[0][0].conv)])


def forced(backend, solver, case):
    return [(problem, f"native/{solver.name}") for problem in backend.problems(solver, case)]


@over_solvers(layers_and_random)
def test_matches_reference_and_repeats_its_bits(backend, solver, case):
    check(backend, forced(backend, solver, case))


@over_solvers(
    first_of(
        Case("ragged", layer(2, (9, 7), 40, 72, 3, (2, 1), 1), BF16),
        Case("tf32", layer(3, (11, 11), 72, 136, 2, pad=1), allow_tf32=True),
        Case("wide", layer(5, (13, 13), 264, 200, 3, pad=1), BF16),
        *LAYERS,
    )
)
def test_lower_ranked_plans(backend, solver, case):
    work = []
    for problem, engine in forced(backend, solver, case):
        last = len(solver.plans(problem, backend.device)) - 1
        ranks = {last} if backend.name == "emulator" else {min(1, last), last // 2, last}
        work += [(problem, f"{engine}/{rank}") for rank in sorted(ranks)]
    check(backend, work)


@over_solvers(first_of(*NAN_CASES))
def test_nan_reaches_only_the_windows_that_hold_it(backend, solver, case):
    def poisoned(problem):
        operands = random_operands(problem)
        # In wgrad, whether dy's NaN times the padding counts is left open.
        activation = operands[1 if problem.role is Role.WGRAD else 0]
        activation.flat[[0, activation.size // 3 + 1, -1]] = np.nan
        return operands

    check(backend, forced(backend, solver, case), poisoned)


@over_solvers(first_of(*LONG_SUMS))
def test_long_sums_keep_float32_accuracy(backend, solver, case):
    check(backend, forced(backend, solver, case))


@over_solvers(
    lambda backend, solver: (
        backend.cases(solver, LAYERS, 4) + backend.cases(solver, RANDOM_CASES, 2)
    ),
    [NO_GPU],
)
def test_compiles_for_hopper_without_spills(backend, solver, case):
    def compile_plan(work):
        call = choose(work[0], backend.device, work[1]).plan.call
        assert all(launch.shared_bytes <= backend.device.shared_bytes for launch in call.launches)
        return nvrtc.compile_cubin(call.source, compiler.headers(), call.arch).log

    with ThreadPoolExecutor() as pool:
        for log in pool.map(compile_plan, forced(backend, solver, case)):
            assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


@pytest.mark.parametrize("solver", CONV_SOLVERS, ids=lambda solver: solver.name)
def test_every_solver_has_cases(solver):
    for cases in (LAYERS, RANDOM_CASES, NAN_CASES, LONG_SUMS):
        assert any(backend.cases(solver, cases, 1) for backend in (ON_CPU, NO_GPU))


@pytest.mark.parametrize("device", [CPU, EMULATED_DEVICE, H100], ids=lambda device: device.arch)
def test_every_case_has_a_native_plan(device):
    for case in LAYERS + RANDOM_CASES[:100]:
        for role in Role:
            plan = choose(case.problem(role), device, "native").plan
            assert plan.seconds > 0
            assert plan.workspace_bytes >= 0


@pytest.mark.parametrize("case", LAYERS[:10] + RANDOM_CASES[:15], ids=lambda case: case.name)
def test_xla_engine(case):
    problems = [case.problem(role) for role in Role]
    operands = [random_operands(problem) for problem in problems]

    @jax.jit
    def run_all(operands):
        return [convolve(p, *pair, "xla") for p, pair in zip(problems, operands, strict=True)]

    # cuDNN's choice of algorithm is slow, and its accuracy is not ours to promise.
    with ON_CPU.active():
        assert "custom_call @jaxdnn" not in run_all.lower(operands).as_text()
        results = run_all(operands)
    for problem, pair, result in zip(problems, operands, results, strict=True):
        assert result.dtype == problem.out_dtype
        assert relative_error(result, conv_reference(case.conv, problem.role, *pair)) < bound(
            problem
        )
