"""Settings that must be in place before JAX starts."""

import os
import tempfile

import pytest

# Several test processes share the GPU and the cores.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Enough to test sharding.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# No test may read or change what its user has tuned.
_tuning = tempfile.TemporaryDirectory(prefix="jaxdnn-tuning-", ignore_cleanup_errors=True)
os.environ["JAXDNN_TUNING_DIR"] = os.path.join(_tuning.name, "store")

if "JAXDNN_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxdnn-tests-", ignore_cleanup_errors=True)
    os.environ["JAXDNN_CACHE_DIR"] = _cache.name


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def isa(request, monkeypatch):
    """Each instruction set of the CPU kernels."""
    from jaxdnn.runtime import cpu_launcher

    if request.param not in cpu_launcher.INSTRUCTION_SETS:
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("JAXDNN_CPU_ISA", request.param)
