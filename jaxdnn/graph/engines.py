"""Engine ids, and which engines can run a graph."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxdnn.engines.choice import ENGINES
from jaxdnn.engines.device import Device
from jaxdnn.graph.enums import DTYPES, DataType
from jaxdnn.graph.errors import GraphNotSupportedError
from jaxdnn.graph.nodes import Node
from jaxdnn.graph.nodes.base import Options
from jaxdnn.graph.settings import as_int64

WORKSPACE_KNOB = "global.workspace_size_limit"
_NEEDS_X64 = "needs JAX's jax_enable_x64 option"


def engine_id(name: str) -> int:
    """As in hipDNN: the name's 64-bit FNV-1a hash, read as signed, and 0 for an empty name."""
    if not name:
        return 0
    digest = functools.reduce(
        lambda digest, byte: (digest ^ byte) * 0x100000001B3 % 2**64,
        name.encode(),
        0xCBF29CE484222325,
    )
    return digest - 2**64 if digest >= 2**63 else digest


MIOPEN_ENGINE_NAME = "MIOPEN_ENGINE"
MIOPEN_ENGINE_DETERMINISTIC_NAME = "MIOPEN_ENGINE_DETERMINISTIC"
MIOPEN_ENGINE_ID = engine_id(MIOPEN_ENGINE_NAME)
MIOPEN_ENGINE_DETERMINISTIC_ID = engine_id(MIOPEN_ENGINE_DETERMINISTIC_NAME)
_NAMES = {engine_id(name): name for name in ENGINES} | {
    MIOPEN_ENGINE_ID: "native",
    MIOPEN_ENGINE_DETERMINISTIC_ID: "deterministic",
}


def as_engine_id(engine: Any) -> int:
    return engine_id(engine) if isinstance(engine, str) else as_int64(engine, "An engine id")


def engine_name(engine: int | str) -> str | None:
    """Which of jaxdnn's engines an id or a name means, if any."""
    return _NAMES.get(as_engine_id(engine))


class Ranking(NamedTuple):
    engines: list[str]
    refusal: str  # why jaxdnn's own engines are not among them


def check_runnable(nodes: Sequence[Node]) -> None:
    """Raises for what no engine can do."""
    usable = {t for t, dtype in DTYPES.items() if jax.dtypes.canonicalize_dtype(dtype) == dtype}
    for node in nodes:
        reason = node.unsupported()
        if node.get_compute_data_type() is DataType.DOUBLE and DataType.DOUBLE not in usable:
            reason = f"it computes in DOUBLE, which {_NEEDS_X64}"
        for tensor in node.tensors:
            kind = tensor.data_type
            if tensor.get_ragged_offset():
                reason = f"tensor {tensor.label} is ragged, which is not supported"
            elif kind not in DTYPES:
                reason = f"tensor {tensor.label} is {kind.name}, which is not supported"
            elif kind not in usable and not tensor.get_is_pass_by_value():
                reason = f"tensor {tensor.label} is {kind.name}, which {_NEEDS_X64}"
        if reason:
            raise GraphNotSupportedError(f"{node.label}: {reason}.")


def rank(nodes: Sequence[Node], device: Device, options: Options) -> Ranking:
    """Asks the solvers about each node alone, so that nothing is traced."""
    if device.platform != "cpu" and not device.is_gpu:
        return Ranking(["xla"], f"there are no kernels for {device.platform}")
    is_competitive = True
    for node in nodes:
        if obstacle := node.obstacle(device, options):
            if obstacle.is_refusal:
                return Ranking(["xla"], f"{node.label}: {obstacle.reason}")
            is_competitive = False
    # The deterministic engine comes last, as hipDNN's does.
    return Ranking(
        [*(["native", "xla"] if is_competitive else ["xla", "native"]), "deterministic"], ""
    )
