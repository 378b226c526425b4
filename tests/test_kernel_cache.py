"""Compiling kernels, and keeping them on disk."""

import collections
import os
from unittest import mock

import pytest

from jaxdnn.runtime import compiler, disk_cache, nvrtc

SOURCE = 'extern "C" __global__ void fill(float* out) { *out = 1; }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles():
    with mock.patch.object(nvrtc, "compile_apart", wraps=nvrtc.compile_apart) as spy:
        yield spy


def binary_in_a_new_process(source=SOURCE, arch="sm_80"):
    with mock.patch.object(compiler, "_jobs", collections.OrderedDict()):
        return compiler.binary(source, arch)


def test_a_kernel_is_compiled_once(compiles):
    binary = binary_in_a_new_process()
    assert binary.startswith(b"\x7fELF")
    assert binary_in_a_new_process() == binary
    assert compiles.call_count == 1


def test_source_arch_and_toolchain_are_all_in_the_key(compiles):
    binary_in_a_new_process()
    binary_in_a_new_process(SOURCE.replace("1", "2"))
    binary_in_a_new_process(arch="sm_90")
    with mock.patch.object(compiler, "_toolchain_digest", lambda: "another"):
        binary_in_a_new_process()
    assert compiles.call_count == 4


def test_a_started_job_is_shared():
    job = compiler.start(SOURCE + "// shared", "sm_80")
    assert compiler.start(SOURCE + "// shared", "sm_80") is job
    assert job.result() == compiler.binary(SOURCE + "// shared", "sm_80")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_file_is_replaced(folder, compiles, damage):
    binary = binary_in_a_new_process()
    (path,) = (folder / "kernels").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert binary_in_a_new_process() == binary_in_a_new_process() == binary
    assert compiles.call_count == 2


def test_a_file_under_another_key_is_a_miss(folder):
    disk_cache.write("one", b"data")
    assert disk_cache.read("one") == b"data"
    (folder / "kernels" / "one").rename(folder / "kernels" / "two")
    assert disk_cache.read("two") is None


def test_a_read_only_folder_still_serves_its_files(folder):
    disk_cache.write("old", b"data")
    (folder / "kernels").chmod(0o500)
    if os.access(folder / "kernels", os.W_OK):
        pytest.skip("this user can write to any folder")
    assert binary_in_a_new_process().startswith(b"\x7fELF")
    assert disk_cache.read("old") == b"data"


def test_an_unusable_folder_costs_only_a_recompile(folder, compiles):
    folder.write_text("a file in the folder's place")
    assert binary_in_a_new_process() == binary_in_a_new_process()
    assert compiles.call_count == 2


def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("JAXDNN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk_cache.folder() == tmp_path / "jaxdnn"


def test_a_failed_compile_shows_the_log_and_stores_nothing(folder):
    with pytest.raises(nvrtc.CompileError, match=r'"missing" is undefined'):
        binary_in_a_new_process(SOURCE.replace("1", "missing"))
    assert not folder.exists()
