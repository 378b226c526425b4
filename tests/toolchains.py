"""Marks for tests that need a compiler or a solver which may be missing."""

import pytest

from jaxdnn.engines.registry import DISABLED
from jaxdnn.runtime import hiprtc


def _has_hiprtc():
    try:
        return bool(hiprtc.library_path())
    except RuntimeError:
        return False


needs_hiprtc = pytest.mark.skipif(not _has_hiprtc(), reason="no hipRTC: see docs/hardware.md")


def with_compilers(*archs):
    """Parameters that are skipped where their compiler is missing."""
    return [pytest.param(a, marks=[needs_hiprtc] * a.startswith("gfx")) for a in archs]


needs_wgmma = pytest.mark.skipif("sm90_wgmma" in DISABLED, reason="sm90_wgmma is disabled")
