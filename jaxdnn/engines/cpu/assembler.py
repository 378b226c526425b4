"""Translates a pointwise program for the interpreter in csrc/cpu/map.h.

The machine has one register, the strip, and an instruction names up to two locations, a and b:

    load, save, accumulate     strip = a; a = strip; a += strip
    read, write                load and save by way of a conversion or a broadcast
    add, sub, gt, ...          strip = strip + a, and so on; `sub_from` is a - strip
    fma, add_product           strip * a + b; a * b + strip
    select                     b if strip else a
    exp, pow, ...              strip = pow(strip, b), worked out in a
    fetch                      asks the cache for a later strip of a and b
"""

import collections
import functools
from typing import NamedTuple

import numpy as np

from jaxdnn.problems.pointwise import Op, Program, Varies
from jaxdnn.runtime.cpu_call import FLOAT32, OPERATIONS, Instruction, Location, Place

_CODES = {name: code for code, name in enumerate(OPERATIONS)}
_FUNCTIONS = frozenset(OPERATIONS[OPERATIONS.index("select") + 1 :])
_ON_BOOLEANS = {"and": "mul", "or": "max", "xor": "ne"}
# With the first two arguments exchanged.
_MIRRORED = {"sub": "sub_from", "gt": "lt", "lt": "gt", "ge": "le", "le": "ge"} | {
    name: name for name in ("add", "mul", "max", "min", "eq", "ne", "fma")
}
_INPUT_PLACES = {
    Varies.NEVER: Place.SCALAR,
    Varies.CHANNEL: Place.CHANNELS,
    Varies.FULLY: Place.TENSOR,
}
_SPARE = 0  # a location that nothing stays in


class Assembly(NamedTuple):
    """The locations have neither offsets nor strides yet."""

    locations: tuple[Location, ...]
    code: list[Instruction]
    short_code: list[Instruction]


@functools.lru_cache(maxsize=1024)
def assemble(program: Program, has_planes: bool) -> Assembly:
    whole, short = (_Assembler(program, has_planes, each) for each in (False, True))
    # They differ only in how many temporaries they end with.
    locations = max(whole.locations, short.locations, key=len)
    return Assembly(tuple(locations), whole.code, short.code)


class _Assembler:
    """Values are saved only when the strip is needed for another, and they for later."""

    def __init__(self, program: Program, has_planes: bool, is_short: bool) -> None:
        self.locations = [Location(Place.TEMPORARY)]
        self.code: list[Instruction] = []
        self._has_planes, self._is_short = has_planes, is_short
        self._homes: dict[int, int] = {}  # of the values that are in memory
        self._free: list[int] = []
        self._held: int | None = None  # in the strip
        self._uses = collections.Counter(arg for op in program.ops for arg in op.args)

        leaves = {i: self._leaf(program, op) for i, op in enumerate(program.ops) if not op.args}
        endings = collections.defaultdict(list)
        for i, (value, dtype) in enumerate(program.outputs):
            endings[value].append(self._add(Location(Place.OUTPUT, dtype, i)))
        for i, value in enumerate(program.sums):
            buffer = len(program.outputs) + 2 * i
            endings[value].append(self._add(Location(Place.SUM, FLOAT32, buffer)))

        direct = [i for i, _ in enumerate(self.locations) if self._is_direct(i)]
        for i in range(0, len(direct), 2):
            self._emit("fetch", *direct[i : i + 2])
        for value, op in enumerate(program.ops):
            if op.args:
                self._compute(value, op)
            else:
                self._open(value, leaves[value])
            for location in endings[value]:
                self._hold(value)
                self._store(location)
        self._emit("end")

    def _add(self, location: Location) -> int:
        self.locations.append(location)
        return len(self.locations) - 1

    def _leaf(self, program: Program, op: Op) -> int:
        if op.name == "constant":
            bits = np.float32(float.fromhex(str(op.param))).view(np.uint32)
            return self._add(Location(Place.CONSTANT, FLOAT32, int(bits)))
        number = int(op.param or 0)
        dtype, varies = program.inputs[number]
        place = _INPUT_PLACES.get(varies, Place.BROADCAST)
        if place is Place.CHANNELS and self._has_planes:
            place = Place.BROADCAST
        return self._add(Location(place, dtype, number))

    def _is_direct(self, location: int) -> bool:
        """Whether instructions reach into the tensor itself."""
        place, dtype, *_ = self.locations[location]
        return place in (Place.TENSOR, Place.OUTPUT) and dtype == FLOAT32 and not self._is_short

    def _emit(self, name: str, first: int = _SPARE, second: int = _SPARE) -> None:
        self.code.append(Instruction(_CODES[name], first, second))

    def _open(self, value: int, location: int) -> None:
        self._homes[value] = location
        is_streamed = self.locations[location].place in (Place.TENSOR, Place.BROADCAST)
        if is_streamed and not self._is_direct(location):
            self._save()
            self._emit("read", location)
            self._held = value

    def _store(self, location: int) -> None:
        if self.locations[location].place is Place.SUM:
            suffix = "_planes" if self._has_planes else "_short" * self._is_short
            self._emit("accumulate" + suffix, location)
        else:
            self._emit("save" if self._is_direct(location) else "write", location)

    def _save(self, spent: int = 0) -> None:
        """Keeps the strip's value if it has more uses to come than the `spent` ones."""
        value = self._held
        if value is not None and value not in self._homes and self._uses[value] > spent:
            home = self._free.pop() if self._free else self._add(Location(Place.TEMPORARY))
            self._homes[value] = home
            self._emit("save", home)

    def _hold(self, value: int) -> None:
        if self._held != value:
            self._save()
            self._emit("load", self._homes[value])
            self._held = value

    def _compute(self, value: int, op: Op) -> None:
        name, args = _ON_BOOLEANS.get(op.name, op.name), op.args
        if name in _MIRRORED and self._held == args[1]:
            name, args = _MIRRORED[name], (args[1], args[0], *args[2:])
        elif name == "fma" and self._held == args[2]:
            name, args = "add_product", (args[2], *args[:2])
        self._hold(args[0])
        self._save(spent=1)
        others = [self._homes[arg] for arg in args[1:]]
        self._emit(name, *([_SPARE, *others] if name in _FUNCTIONS else others))
        self._held = value
        for arg in args:
            self._uses[arg] -= 1
            home = self._homes.get(arg)
            if home and not self._uses[arg] and self.locations[home].place is Place.TEMPORARY:
                self._free.append(home)
