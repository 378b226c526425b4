"""Descriptions of devices: all that a solver may know, so that planning needs no hardware."""

import dataclasses
import functools

import jax


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str  # as JAX's lowering names it: "cpu", "cuda", "rocm", "tpu"
    arch: str
    cores: int = 1
    shared_bytes: int = 48 * 1024  # the most that one block may have
    wave_size: int = 32
    bandwidth: float = 1e12  # bytes a second
    fma_flops: float = 1e13  # float32, without matrix units
    tuned: bool = False  # whether our dense kernels were measured against XLA's on it

    @property
    def is_gpu(self) -> bool:
        return self.platform in ("cuda", "rocm")


CPU = Device("cpu", "cpu", bandwidth=2e10, fma_flops=1e11, tuned=True)
H100 = Device("cuda", "sm_90", 132, 227 * 1024, bandwidth=3e12, fma_flops=6e13, tuned=True)


def device_named(arch: str) -> Device:
    """A typical device of an architecture such as "cpu", "sm_90" or "sm_80"."""
    for device in (CPU, H100):
        if arch == device.arch:
            return device
    if arch.startswith("sm_") and arch[3:].isdigit():
        return Device("cuda", arch, cores=80)
    raise ValueError(f"Unknown arch {arch!r}: expected 'cpu' or an NVIDIA one such as 'sm_90'.")


@functools.cache
def local_device(platform: str) -> Device:
    """This process's device on a platform. Its GPUs are taken to be all of one model."""
    if platform == "cpu":
        return CPU
    if platform != "cuda":
        return Device(platform, platform)
    card = jax.local_devices(backend=platform)[0]
    typical = device_named("sm_" + card.compute_capability.replace(".", ""))
    return dataclasses.replace(typical, cores=card.core_count)


def default_device() -> Device:
    """The device that JAX computes on unless told otherwise."""
    platform = jax.default_backend()
    if platform == "gpu":
        platform = "rocm" if "rocm" in jax.devices()[0].client.platform_version.lower() else "cuda"
    return local_device(platform)
