"""Compiles the candidates of many problems side by side, and then checks and times each."""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdnn.engines.choice import Candidate
from jaxdnn.tuning import clock, data
from jaxdnn.tuning.reference import AnyProblem, reference

# XLA's programs here run once, so autotuning cannot pay, and they must round where kernels do.
_RUN_ONCE: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_allow_excess_precision": False}
_MOST_GPU_SETS = 16  # in one call, so that a short kernel outlasts the call's dispatch
_GPU_SECONDS, _CPU_SECONDS = 0.009, 0.03


class Measurement(NamedTuple):
    candidate: Candidate
    seconds: float | None = None
    error: float | None = None  # the worst result's distance from the reference
    agreed: bool | None = None  # None if it was not compared
    failure: str = ""

    @property
    def fault(self) -> str:
        """Empty unless it raised or disagreed."""
        differs = self.agreed is False
        return f"differs from the reference by {self.error:.2g}" if differs else self.failure


def _compile(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.jit(function).lower(*arguments).compile(_RUN_ONCE)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


class _Workshop:
    """Compiles in the background. Problems share the programs that draw and compare arrays."""

    def __init__(self) -> None:
        # More threads than cores, since each spends part of its time waiting for Python's lock.
        self.pool = ThreadPoolExecutor(min(32, 3 * (os.cpu_count() or 1) // 2), "jaxdnn-tune")
        self._shared: dict[Hashable, Future[Any]] = {}

    def _once(self, key: Hashable, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if key not in self._shared:
            self._shared[key] = self.pool.submit(_compile, function, *arguments)
        return self._shared[key]

    def drawing(self, operand: data.Operand) -> Future[Any]:
        draw = functools.partial(data.draw, operand.shape, operand.dtype)
        return self._once(("draw", operand.shape, operand.dtype), draw, *operand.arguments(0))

    def comparing(self, result: jax.ShapeDtypeStruct) -> Future[Any]:
        return self._once(("compare", result.shape, result.dtype), data.distance, result, result)


class Trial:
    """One problem's candidates, on JAX's default device."""

    def __init__(
        self, problem: AnyProblem, candidates: Sequence[Candidate], workshop: _Workshop
    ) -> None:
        self.problem, self.candidates = problem, candidates
        on_gpu = jax.default_backend() != "cpu"
        self._set_count = clock.input_sets(problem.bytes_moved, _MOST_GPU_SETS if on_gpu else 2)
        self._budget = _GPU_SECONDS if on_gpu else _CPU_SECONDS
        self._operands = data.operands_of(problem)
        self._avals = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self._operands]
        with_xla = jax.jit(data.as_laid_out(problem, functools.partial(reference, problem)))
        results = with_xla.eval_shape(*self._avals)
        self._tolerance = data.tolerance(problem, [result.dtype for result in results])
        submit = workshop.pool.submit
        self._reference = submit(lambda: with_xla.lower(*self._avals).compile(_RUN_ONCE))
        self._programs = {each.name: submit(self._compile, each) for each in candidates}
        self._draws = [workshop.drawing(operand) for operand in self._operands]
        self._comparisons = [workshop.comparing(result) for result in results]
        self._expected: list[jax.Array] | None = None

    def _compile(self, candidate: Candidate) -> Any:
        run = jax.jit(
            data.as_laid_out(self.problem, candidate.plan.run)
        )  # traced once for all sets
        program = jax.jit(lambda sets: [run(*operands) for operands in sets])
        return program.lower([self._avals] * self._set_count).compile()

    def wait(self) -> None:
        wait([self._reference, *self._programs.values(), *self._draws, *self._comparisons])

    @functools.cached_property
    def _sets(self) -> list[list[jax.Array]]:
        """The first set is only checked, and the others are timed.

        So the memory that a candidate gets for its results does not hold the right ones already.
        """
        seeds = itertools.count(1)
        pairs = list(zip(self._draws, self._operands, strict=True))
        return [
            [draw.result()(*operand.arguments(next(seeds))) for draw, operand in pairs]
            for _ in range(1 + self._set_count)
        ]

    def run_reference(self) -> None:
        """Until this has succeeded, candidates are timed but not compared."""
        self._expected = jax.block_until_ready(self._reference.result()(*self._sets[0]))

    def measure(self, candidate: Candidate) -> Measurement:
        """An exception becomes the measurement's `failure`."""
        try:
            error = self._check(candidate)
            agreed = None if error is None else error <= self._tolerance
            return Measurement(candidate, self.seconds(candidate), error, agreed)
        except Exception as exception:
            return Measurement(candidate, failure=describe_error(exception))

    def _check(self, candidate: Candidate) -> float | None:
        program = self._programs[candidate.name].result()
        results = jax.block_until_ready(program(self._sets[:-1]))[0]
        if self._expected is None:
            return None
        triples = zip(self._comparisons, results, self._expected, strict=True)
        errors = jax.device_get([compare.result()(*pair) for compare, *pair in triples])
        return float(np.max(errors, initial=0))

    def seconds(self, candidate: Candidate) -> float:
        call = functools.partial(self._programs[candidate.name].result(), self._sets[1:])
        return clock.least_seconds(call, self._budget) / self._set_count

    def release(self) -> None:
        vars(self).pop("_sets", None)
        self._expected = None
        self._programs.clear()


def trials(
    work: Iterable[tuple[AnyProblem, Sequence[Candidate]]], at_once: int = 256
) -> Iterator[Trial]:
    """A trial for each problem, usable until the next is taken. Meanwhile nothing compiles.

    About `at_once` candidates are compiled together.
    """
    workshop, pending = _Workshop(), iter(work)
    try:
        while True:
            batch: list[Trial] = []
            for problem, candidates in pending:
                batch.append(Trial(problem, candidates, workshop))
                if sum(len(trial.candidates) for trial in batch) >= at_once:
                    break
            if not batch:
                return
            for trial in batch:
                trial.wait()
            for trial in batch:
                yield trial
                trial.release()
    finally:
        workshop.pool.shutdown(wait=False, cancel_futures=True)
