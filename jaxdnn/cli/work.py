"""Reads the work that `check`, `bench` and `compile` are given."""

import math
import os
import sys
from collections.abc import Sequence
from typing import BinaryIO

from jaxdnn.cli import driver_flags, driver_graphs
from jaxdnn.cli.report import UsageError
from jaxdnn.graph import Graph

MOST_FILE_BYTES = 2**28
_BYTES_PER_ELEMENT = 24  # a float64 copy and the temporaries of making and comparing it


def read_graphs(words: Sequence[str]) -> list[Graph]:
    """From files, or "-" for standard input, or else the words of a MIOpenDriver command."""
    if list(words) == ["-"]:
        return _from_file(sys.stdin.buffer)
    if not words:
        raise UsageError("Expected a graph's file, a MIOpen log, or MIOpenDriver's arguments.")
    if not os.path.exists(words[0]) or "MIOpenDriver" in os.path.basename(words[0]).split("."):
        return _from_text(" ".join(words))
    graphs = []
    for path in words:
        try:
            with open(path, "rb") as file:
                graphs += [g if g.name else g.set_name(path) for g in _from_file(file)]
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    return graphs


def _from_file(file: BinaryIO) -> list[Graph]:
    data = file.read(MOST_FILE_BYTES + 1)
    if len(data) > MOST_FILE_BYTES:
        raise UsageError(f"A file has at most {MOST_FILE_BYTES} bytes: cut a log down with grep.")
    if b"\0" in data[:8]:
        return [Graph.deserialize(data)]
    if data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return [Graph.from_json(data)]
    return _from_text(data.decode(errors="replace"))


def _from_text(text: str) -> list[Graph]:
    """In a log only the commands count, and each only once."""
    lines = [line for line in text.replace("\\\n", " ").splitlines() if line.strip()]
    commands = [line for line in lines if "MIOpenDriver" in line] or lines
    distinct = {" ".join(driver_flags.words_of(line)): None for line in commands}
    if len(distinct) > 1:  # a model's log has pooling and the like too
        distinct = {line: None for line in distinct if line.startswith(("conv", "bnorm"))}
    if not distinct:
        raise UsageError("Found neither a graph nor MIOpenDriver's conv* or bnorm* commands.")
    return [graph for line in distinct for graph in driver_graphs.graphs_of(line)]


def check_fits(graph: Graph) -> None:
    """Refuses what would only get the process killed."""
    needed = _BYTES_PER_ELEMENT * sum(math.prod(each.dim) for each in graph.validate().tensors)
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise UsageError(
            f"{graph.name} needs about {needed / 1e9:.0f} GB of host memory: use a smaller batch."
        )


def planned(graph: Graph, engine: str) -> Graph:
    """On exactly this engine, so that XLA never passes for our kernels."""
    return graph.build_operation_graph().create_execution_plan_ext(engine).build_plans()
