import csv
from pathlib import Path

import jax
import pytest

from benchmarks import layers
from benchmarks.layer import read_layers

FOLDER = Path(layers.__file__).parent


@pytest.mark.parametrize(
    ("name", "torchvision_parameters"),
    [
        ("resnet50", 25_557_032),
        ("resnext50", 25_028_904),
        ("mobilenetv2", 3_504_872),
        ("convnext_t", 28_589_128),
    ],
)
def test_models_are_torchvisions(name, torchvision_parameters):
    pytest.importorskip("flax")
    from benchmarks import models, training

    state, _ = training.shapes(models.CASES[name])
    assert sum(leaf.size for leaf in jax.tree.leaves(state.params)) == torchvision_parameters


def test_bytes_and_operations_give_the_recorded_floors():
    by_name = {layer.name: layer for layer in read_layers(FOLDER / "layers.csv")}
    peers = layers.read_peers(FOLDER / "peers-h100.csv")
    assert len(peers) == 3 * len(by_name)
    for (name, which), recorded in peers.items():
        layer = by_name[name]
        flops = 798e12 * 2 / layer.dtype.itemsize
        floor = max(layer.bytes_moved(which) / 3e12, layer.operations / flops)
        assert 1e6 * floor == pytest.approx(recorded.floor_us, abs=1), (name, which)


def test_a_bad_row_is_named(tmp_path):
    path = tmp_path / "layers.csv"
    path.write_text(
        "dtype,batch,spatial,c_in,c_out,filter,stride,pad,dilation,groups\n"
        "float32,1,8x8,4,4,3x3,1,1,1,1\n"
        "float32,1,8x8,4,4,3x3x3,1,1,1,1\n"
    )
    with pytest.raises(ValueError, match="line 3: filter 3x3x3"):
        read_layers(path)


def test_layer_benchmark_outlives_a_failing_row(tmp_path, monkeypatch):
    monkeypatch.setattr(layers.timing, "rates", lambda: layers.timing.Rates(1e10, 1e11))
    path = tmp_path / "rows.csv"
    options = "--name resnet_3x3_56 --passes dgrad --engine absent native --tiny --check --no-torch"
    status = layers.main([str(FOLDER / "layers-cpu.csv"), *options.split(), "--csv", str(path)])
    failed, measured = csv.DictReader(path.read_text().splitlines())
    assert status == 1
    assert "Unknown engine" in failed["failure"]
    assert measured["failure"] == ""
    assert measured["kernel"].startswith("jaxdnn")
    assert list(layers.read_peers(path)) == [("resnet_3x3_56", "dgrad")]
