"""Draws each pass's speed-up over the best peer, from the --csv output of benchmarks.layers."""

import argparse
import collections
import csv
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.layers import read_peers

# Told apart by shape too, and so without colour vision.
_MARKS = {"fprop": ("o", "#0072b2"), "dgrad": ("s", "#e69f00"), "wgrad": ("^", "#009e73")}
_ROW_INCHES = 0.19

Family = dict[str, dict[str, float | None]]  # by layer and pass; None for one that failed


def read_speedups(path: Path, engine: str | None) -> dict[str, Family]:
    peers = read_peers(path)
    families: dict[str, Family] = collections.defaultdict(lambda: collections.defaultdict(dict))
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            engine = engine or row["engine"]
            if row["engine"] == engine:
                best = None if row["failure"] else peers[row["name"], row["pass"]].best_us
                speedup = best and best / float(row["jaxdnn_us"])
                families[row["family"]][row["name"]][row["pass"]] = speedup
    if not families:
        raise ValueError(f"{path} has no rows" + f" for the engine {engine!r}" * bool(engine) + ".")
    return families


def _measured(*families: Family) -> list[float]:
    passes = (each for family in families for each in family.values())
    return [value for each in passes for value in each.values() if value]


def _summary(*families: Family) -> str:
    values = _measured(*families)
    if not values:
        return "no pass ran"
    return f"geometric mean {statistics.geometric_mean(values):.2f}x over {len(values)} passes"


def _draw_family(axes: Any, title: str, family: Family) -> None:
    for offset, (which, (marker, colour)) in enumerate(_MARKS.items(), start=-1):
        xs = [passes.get(which) or math.nan for passes in family.values()]
        ys = [row + 0.16 * offset for row in range(len(family))]
        axes.scatter(xs, ys, 20, colour, marker=marker, label=which, linewidths=0, zorder=3)
    labels = [name + " (failed)" * (None in passes.values()) for name, passes in family.items()]
    axes.set_yticks(range(len(family)), labels)
    axes.set_ylim(len(family) - 0.4, -0.6)
    axes.set_title(f"{title}: {_summary(family)}", loc="left", fontsize=9, fontweight="bold")
    axes.axvline(1, color="black", linewidth=0.9)
    axes.grid(color="0.9")
    axes.tick_params(length=0, labelbottom=True)
    axes.spines[:].set_visible(False)


def draw(families: dict[str, Family], title: str) -> Figure:
    heights = [len(family) + 0.2 for family in families.values()]
    size = (7.5, _ROW_INCHES * sum(heights) + 0.55 * len(heights) + 0.9)
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, family) in zip(panels, families.items(), strict=True):
        _draw_family(axes, name, family)
    values = [1, *_measured(*families.values())]
    axes.set_xscale("log")
    axes.set_xlim(min(values) / 1.15, max(values) * 1.15)
    steps = (1, 1.5, 2, 3, 5, 7) if max(values) < 40 * min(values) else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_xlabel("speed-up over the faster of stock JAX and PyTorch (right of 1x: jaxdnn wins)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"{title}: {_summary(*families.values())}", fontsize=11)
    return figure


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("out", type=Path, help="its suffix gives the format, such as .svg or .png")
    parser.add_argument("--title", default="jaxdnn by layer", help="name the device here")
    parser.add_argument("--engine", help="whose rows to draw; the first one's by default")
    options = parser.parse_args(arguments)
    # Names stay text, and the same figures give the same file.
    style: Any = {
        "font.size": 8,
        "text.parse_math": False,
        "svg.hashsalt": "",
        "legend.frameon": False,
    }
    try:
        with matplotlib.rc_context(style):
            figure = draw(read_speedups(options.csv, options.engine), options.title)
            figure.savefig(options.out, dpi=130, metadata={"Date": None})
    except KeyError as error:
        parser.error(f"{options.csv} lacks {error}. Write it with benchmarks.layers --csv.")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
