"""Parses the command line, and turns each outcome into text and an exit status."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxdnn.cli import bench, check, compile, info, work
from jaxdnn.cli.report import Report, UsageError
from jaxdnn.engines.choice import ENGINES, UnsupportedError
from jaxdnn.graph import GraphError, GraphNotSupportedError

_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130
_WORK = """WORK is any of:
  graph.json ...     graphs in hipDNN's JSON or FlatBuffers
  miopen.log ...     a log with MIOpenDriver commands in it, or - for standard input
  convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1
  "MIOpen(HIP): Command [...] ./bin/MIOpenDriver bnorm -n 32 -c 64 -m 1"
"""
_COMMANDS = {
    "info": ("", "Show devices, compilers and caches, and what is missing."),
    "check": (" [WORK]", "Run WORK against the reference, or test all of this machine's kernels."),
    "bench": (" WORK", "Time WORK beside stock JAX."),
    "compile": (" --out DIR WORK", "Write the source and code object of each of WORK's kernels."),
}


def _parser() -> argparse.ArgumentParser:
    """WORK is what this parser does not know, since MIOpenDriver's flags look like options."""
    parser = argparse.ArgumentParser("python -m jaxdnn", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (usage, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            usage=f"python -m jaxdnn {name} [options]{usage}",
            help=summary,
            description=summary,
            epilog=_WORK if usage else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument("--json", action="store_true", help="print JSON, not a table")
        if name in ("check", "bench"):
            command.add_argument("--engine", choices=ENGINES, help="for WORK; native by default")
        if name == "compile":
            command.add_argument("--arch", help="such as sm_80 or gfx942; this GPU's by default")
            command.add_argument("--out", type=Path, required=True, metavar="DIR")
            command.add_argument("--plain", action="store_true", help="without MFMA and WMMA")
    return parser


def _run(options: argparse.Namespace, words: list[str]) -> Report:
    if options.command == "info":
        if words:
            raise UsageError(f"info takes no arguments, got {words[0]!r}.")
        return info.info()
    if options.command == "check" and not words and not options.engine:
        return check.check_machine()
    graphs = work.read_graphs(words)
    if options.command == "compile":
        return compile.compile_graphs(graphs, options.arch, options.out, options.plain)
    run = check.check_graphs if options.command == "check" else bench.bench
    return run(graphs, options.engine or "native")


def main(arguments: Sequence[str] | None = None) -> int:
    options, words = _parser().parse_known_args(arguments)
    try:
        report = _run(options, words)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (GraphNotSupportedError, UnsupportedError, RuntimeError, OSError, MemoryError) as error:
        return _complain(options, error, _FAILED)
    except (UsageError, GraphError) as error:
        return _complain(options, error, _MISUSED)
    print(report.as_json() if options.json else report.as_text())
    return 0 if report.ok else _FAILED


def _complain(options: argparse.Namespace, error: Exception, status: int) -> int:
    report = Report(False, [], [], [str(error) or type(error).__name__])
    print(f"jaxdnn {options.command}: {report.as_text()}", file=sys.stderr)
    if options.json:
        print(report.as_json())
    return status
