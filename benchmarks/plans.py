"""Times and checks the candidate plans of each pass, to see how well the cost model picks."""

import argparse
import collections
import contextlib
import faulthandler
import functools
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxdnn
from benchmarks import layers, timing
from benchmarks.layer import PASSES
from jaxdnn.engines.choice import Candidate, candidates
from jaxdnn.engines.device import Device, default_device, device_named
from jaxdnn.tuning.store import problem_key
from jaxdnn.tuning.trial import Trial, describe_error, trials

Record = dict[str, Any]

REFERENCE = "reference"  # in a solver's place, on the line of a reference that failed
DEVICE_LOST = 3  # the exit status


class Pass(NamedTuple):
    family: str
    name: str
    which: str
    problem: Any
    calls: int = 1
    fused: str = "-"


def layer_passes(options: argparse.Namespace) -> Iterator[Pass]:
    conv = functools.partial(jaxdnn.conv_general_dilated, engine="deterministic")
    for layer in layers.select_layers(options):
        for which in options.passes:
            operands = map(layer.abstract, PASSES[which])
            found = jaxdnn.explain(layer.jax_pass(which, conv), *operands, arch=options.count)
            yield Pass(layer.family, layer.name, which, found.kernels[0].problem)


def model_passes(options: argparse.Namespace) -> list[Pass]:
    """The distinct problems of a fused training step. Their families are their kinds."""
    from benchmarks import models, training

    case = (models.TINY_CASES if options.tiny else models.CASES)[options.model]
    step = jaxdnn.fuse(training.make_step(case.model), engine="deterministic")
    kernels = jaxdnn.explain(step, *training.shapes(case), arch=options.count).kernels
    passes = []
    for kernel, calls in collections.Counter(kernels).items():
        which, _, rest = kernel.label.partition("_")
        name = f"{rest}_{problem_key(kernel.problem)[:4]}"
        family = type(kernel.problem).__name__.removesuffix("Problem").lower()
        if family != "conv" or which in options.passes:
            passes.append(Pass(family, name, which, kernel.problem, calls, kernel.fused))
    return layers.select(passes, options)


def select_candidates(each: Pass, device: Device, options: argparse.Namespace) -> list[Candidate]:
    """The cost model's choice comes first, whatever the options say."""
    first, *others = candidates(each.problem, device)
    return [first] + [
        other
        for other in others
        if other.rank < options.top and other.plan.seconds <= options.within * first.plan.seconds
        if options.solver is None or other.solver in options.solver
    ]


def _identity(record: Record) -> tuple[str, ...]:
    return record["name"], record["pass"], record["solver"], record["config"]


def _record(each: Pass, candidate: Candidate | None, is_first: bool = False) -> Record:
    record = {"family": each.family, "name": each.name, "pass": each.which, "calls": each.calls}
    record |= {"solver": REFERENCE, "config": "", "first": is_first, "fused": each.fused}
    if candidate:
        estimate = round(1e6 * candidate.plan.seconds, 2)
        record |= {"solver": candidate.solver, "config": candidate.plan.config}
        record |= {"rank": candidate.rank, "estimated_us": estimate}
    return record | {"us": None, "agreed": None, "error": None, "failure": ""}


class Log:
    """The output file. One beside it names what is running, in case the process does not return."""

    def __init__(self, path: Path, patience: float) -> None:
        self._path, self._patience = path, patience
        self._marker = path.with_name(path.name + ".running")
        path.touch()
        whole_lines = path.read_bytes().split(b"\n")[:-1]
        self.records = {_identity(each): each for each in map(json.loads, whole_lines)}
        os.truncate(path, sum(len(line) + 1 for line in whole_lines))
        if self._marker.exists() and (text := self._marker.read_text()):
            self.add(json.loads(text) | {"failure": "the process ended while this ran"})
        self._marker.unlink(missing_ok=True)

    def __contains__(self, record: Record) -> bool:
        return _identity(record) in self.records

    def add(self, record: Record) -> None:
        self.records[_identity(record)] = record
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        if failure := record["failure"].partition("\n")[0][:200]:
            print(f"FAILED {' '.join(_identity(record))}: {failure}", flush=True)

    @contextlib.contextmanager
    def running(self, record: Record) -> Iterator[None]:
        self._marker.write_text(json.dumps(record))
        faulthandler.dump_traceback_later(self._patience, exit=True, file=2)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            self._marker.unlink()


def _exit_if_device_is_lost() -> None:
    """After a kernel's fault every later call fails too, and so would an orderly exit."""
    try:
        np.asarray(jnp.negative(np.float32(1)))
    except Exception:
        print("The device is lost. Run the same command again to go on.", flush=True)
        os._exit(DEVICE_LOST)


def run_trial(each: Pass, trial: Trial, first: Candidate, log: Log) -> None:
    def report(record: Record) -> None:
        log.add(record)
        if record["failure"]:
            _exit_if_device_is_lost()

    if (record := _record(each, None)) not in log:
        try:
            with log.running(record):
                trial.run_reference()
        except Exception as error:
            report(record | {"failure": describe_error(error)})
    for candidate in trial.candidates:
        record = _record(each, candidate, candidate is first)
        with log.running(record):
            measured = trial.measure(candidate)
        _, seconds, distance, agreed, _ = measured
        failure = measured.fault
        microseconds = seconds and round(1e6 * seconds, 2)
        report(
            record | {"us": microseconds, "agreed": agreed, "error": distance, "failure": failure}
        )


def measure_all(passes: Sequence[Pass], log: Log, options: argparse.Namespace) -> None:
    started: collections.deque[tuple[Pass, Candidate]] = collections.deque()
    start = time.perf_counter()

    def work() -> Iterator[tuple[Any, list[Candidate]]]:
        for each in passes:
            if time.perf_counter() - start > options.seconds:
                return
            chosen = select_candidates(each, default_device(), options)
            if left := [other for other in chosen if _record(each, other) not in log]:
                started.append((each, chosen[0]))
                yield each.problem, left

    for trial in trials(work(), options.at_once):
        each, first = started.popleft()
        run_trial(each, trial, first, log)
        if not started:
            print(
                f"({len(log.records)} lines after {time.perf_counter() - start:.1f} s)", flush=True
            )


def print_table(records: Sequence[Record], peers: dict[tuple[str, str], layers.Peers]) -> None:
    by_pass = collections.defaultdict(list)
    for record in records:
        if record["us"] and record["agreed"] is not False:
            by_pass[record["name"], record["pass"]].append(record)
    width = max((len(name) for name, _ in by_pass), default=0)
    print(f"{'':{width + 6}} first_us  best_us  peer_us  first choice -> best")
    families: dict[str, list[Any]] = collections.defaultdict(list)
    for (name, which), good in by_pass.items():
        first, best = next((r for r in good if r["first"]), None), min(good, key=lambda r: r["us"])
        peer = peers[name, which].best_us if (name, which) in peers else None
        cells = layers.cells([first["us"] if first else None, best["us"], peer], ".1f")
        ranks = dict.fromkeys(
            f"{r['solver']}/{r['rank']}" if r else "FAILED" for r in (first, best)
        )
        print(f"{name:{width}} {which:5}{cells}  {' -> '.join(ranks)}")
        for family in (best["family"], "all") if first else ():
            families[family].append((first, best, peer))
    print(f"\n{'geometric means':16} passes first/best peer/first  peer/best   first_ms    best_ms")
    for family, rows in sorted(families.items(), key=lambda item: item[0] == "all"):
        ratios = [[first["us"] / best["us"] for first, best, _ in rows]]
        ratios += [[row[2] / row[side]["us"] for row in rows if row[2]] for side in (0, 1)]
        means = [statistics.geometric_mean(each) if each else None for each in ratios]
        totals = [
            sum(row[side]["us"] * row[side]["calls"] for row in rows) / 1e3 for side in (0, 1)
        ]
        print(f"{family:16}{len(rows):7}{layers.cells([*means, *totals], '.3f', 11)}")
    print(f"{sum(bool(each['failure']) for each in records)} of {len(records)} lines failed")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("layers", nargs="?", type=Path, help="a CSV such as benchmarks/layers.csv")
    source("--model", help="the problems of this model's fused training step, such as resnet50")
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("--out", type=Path, help="gets a JSON line for each candidate that it does not have")
    action("--count", metavar="ARCH", help="only count the candidates on a device such as sm_90")
    layers.add_selection_options(parser)
    add("--top", type=int, default=4, help="how many of each solver's plans, best estimate first")
    add("--within", type=float, default=math.inf, help="skip estimates over this times the lowest")
    add("--solver", nargs="+", help="only these solvers' plans, beside the first choice")
    add("--peers", type=layers.read_peers, help="a CSV of peers' figures; on an H100, ours")
    add("--seconds", type=float, default=math.inf, help="start no more passes after this long")
    add("--patience", type=float, help="seconds after which a candidate has hung: exit")
    add("--at-once", type=int, default=256, help="candidates to compile before timing them")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    try:
        options = parser.parse_args(arguments)
        passes = model_passes(options) if options.model else list(layer_passes(options))
        if options.count:
            device = device_named(options.count)
            found = (select_candidates(each, device, options) for each in passes)
            counts = collections.Counter(each.solver for some in found for each in some)
            print(f"{len(passes)} passes, {counts.total()} candidates: {dict(counts)}")
            return 0
        log = Log(options.out, options.patience or (600 if timing.on_cpu() else 10))
    except (OSError, KeyError, ValueError) as error:
        parser.error(str(error))
    print(f"{timing.describe_device()}: {len(passes)} passes", flush=True)
    measure_all(passes, log, options)
    if options.peers is None and timing.on_h100() and not options.tiny:
        options.peers = layers.read_peers(Path(__file__).with_name("peers-h100.csv"))
    print_table(list(log.records.values()), options.peers or {})
    return 0


if __name__ == "__main__":
    sys.exit(main())
