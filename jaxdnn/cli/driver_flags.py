"""Splits a MIOpenDriver command line into its command and its flags' values."""

import re
from collections.abc import Mapping
from typing import Any

from jaxdnn.cli.report import UsageError

MOST_CHARACTERS = 10_000

# Long name: (short name, default). A default of None marks a flag that is read and ignored.
Flags = Mapping[str, tuple[str, Any]]


def _per_axis(name: str, letters: str, default: int) -> Flags:
    return {f"{name}_{axis}": (x, default) for axis, x in zip("dhw", letters, strict=True)}


_RUNNING: Flags = {
    "iter": ("i", None),
    "verify": ("V", None),
    "time": ("t", None),
    "wall": ("w", None),
}
CONV: Flags = {
    **_RUNNING,
    **_per_axis("in", "!HW", 32),
    **_per_axis("fil", "@yx", 3),
    **_per_axis("pad", "$pq", 0),
    **_per_axis("conv_stride", "#uv", 1),
    **_per_axis("dilation", "^lj", 1),
    **_per_axis("trans_output_pad", "%YX", 0),
    "batchsize": ("n", 100),
    "in_channels": ("c", 3),
    "out_channels": ("k", 32),
    "group_count": ("g", 1),
    "spatial_dim": ("_", 2),
    "forw": ("F", 0),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", ""),
    "fil_layout": ("f", ""),
    "out_layout": ("O", ""),
    "bias": ("b", 0),
    "search": ("s", None),
    "solution": ("S", None),
    "math_type": ("M", None),
}
BNORM: Flags = {
    **_RUNNING,
    **_per_axis("in", "DHW", 32),
    "in_d": ("D", 0),
    "batchsize": ("n", 32),
    "in_channels": ("c", 3),
    "mode": ("m", 0),
    "forw": ("F", 0),
    "back": ("b", 0),
    "save": ("s", 0),
    "run": ("r", 0),
    "layout": ("L", ""),
    "inverse_variance": ("I", 0),
    "activ_mode": ("f", 0),
    "activ_alpha": ("x", 1.0),
    "activ_beta": ("y", 1.0),
    "activ_gamma": ("z", None),
}


def words_of(line: str) -> list[str]:
    """From the command on: a log's prefix and the program's path are dropped."""
    if len(line) > MOST_CHARACTERS:
        raise UsageError(f"A MIOpenDriver command has at most {MOST_CHARACTERS} characters.")
    words = re.split(r"MIOpenDriver(?:\.exe)?", line)[-1].split()
    if not words:
        raise UsageError("Expected a command such as `convfp16` after MIOpenDriver.")
    return words


class Values:
    def __init__(self, words: list[str], flags: Flags) -> None:
        self.command, self._flags = words[0], flags
        self._values = {name: default for name, (_, default) in flags.items()}
        names = {f"--{name}": name for name in flags}
        names |= {f"-{letter}": name for name, (letter, _) in flags.items()}
        for flag, text in zip(words[1::2], [*words[2::2], None], strict=False):
            if flag not in names:
                raise UsageError(f"{self.command} has no flag {flag!r}.")
            if text is None:
                raise UsageError(f"{self.command}: {flag} needs a value.")
            self._values[names[flag]] = self._parse(names[flag], text)

    def _parse(self, name: str, text: str) -> Any:
        default = self._flags[name][1]
        try:
            return None if default is None else type(default)(text)
        except ValueError:
            kind = "a whole number" if isinstance(default, int) else "a number"
            raise self._error(name, kind, text) from None

    def _error(self, name: str, expected: str, got: Any) -> UsageError:
        flag = f"-{self._flags[name][0]} (--{name})"
        return UsageError(f"{self.command}: {flag} should be {expected}, got {got!r:.40}.")

    def number(self, name: str, least: float, most: float) -> Any:
        if not least <= self._values[name] <= most:
            raise self._error(name, f"from {least} to {most}", self._values[name])
        return self._values[name]

    def choice(self, name: str, *choices: Any) -> Any:
        """An empty text stands for the first choice."""
        value = choices[0] if self._values[name] == "" else self._values[name]
        if value not in choices:
            raise self._error(name, "one of " + ", ".join(map(str, choices)), value)
        return value
