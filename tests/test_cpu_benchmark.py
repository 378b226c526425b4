import jax
import pytest

from benchmarks import cpu


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="measures the CPU")
def test_a_sampled_layer_is_cut_to_fit_and_compared(tmp_path, capsys):
    path = tmp_path / "layers.csv"
    path.write_text(
        "dtype,batch,spatial,c_in,c_out,filter,stride,pad,dilation,groups\n"
        "float16,100000000,8x8,4,4,3x3,1,1,1,1\n"
    )
    cpu.main(["layers", str(path), "--sample", "1", "--peers", "jax", "--seconds", "0"])
    *_, row, summary = capsys.readouterr().out.splitlines()
    name, *figures = row.split()
    assert (name, len(figures)) == ("line_2", 6)
    assert summary.endswith(f"worst {min(map(float, figures[3:])):.2f}x")
