"""Graphs and checks that several of these tests share."""

import contextlib

import jax
import numpy as np
import pytest

import jaxdnn
from jaxdnn import DataType, ErrorCode, Graph, GraphError
from jaxdnn.testing import error_bound, graph_reference, random_variant_pack, relative_error

FLOAT, HALF, BFLOAT16 = DataType.FLOAT, DataType.HALF, DataType.BFLOAT16
CHANNELS_FIRST = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
CHANNELS_LAST = {3: "NLC", 4: "NHWC", 5: "NDHWC"}


def conv_graph(role, x_dim, w_dim, layout=None, data_type=FLOAT, engine=None, **options):
    """One pass of the convolution of x with w. Its output is named "out"."""
    forward = Graph(io_data_type=data_type)
    y = forward.conv_fprop(forward.tensor(x_dim), forward.tensor(w_dim), **options)
    forward.validate()
    g = Graph(io_data_type=data_type).set_preferred_engine_id_ext(engine)
    dims = {"x": x_dim, "w": w_dim, "dy": y.dim}
    *operands, result = {"fprop": "x w dy", "dgrad": "dy w x", "wgrad": "dy x w"}[role].split()
    tensors = [g.tensor(dims[name], name=name, layout=layout) for name in operands]
    out = getattr(g, f"conv_{role}")(*tensors, **options).set_name("out").set_output(True)
    out.set_dim(dims[result]).set_stride(jaxdnn.generate_strides(dims[result], layout))
    return g


def conv_bias_relu(x_dim=(2, 8, 6, 6), w_dim=(16, 8, 3, 3), data_type=FLOAT, **graph_options):
    g = Graph(io_data_type=data_type, **graph_options)
    x = g.tensor(x_dim, name="x", layout="NHWC")
    w = g.tensor(w_dim, name="w", layout="NHWC")
    b = g.tensor([1, w_dim[0], 1, 1], name="b")
    y = g.conv_fprop(x, w, padding=[1, 1], name="stem")
    g.relu(g.bias(y, b)).set_name("y").set_output(True)
    return g


def channel_tensors(g, x, *names):
    dim = [1, x.dim[1]] + [1] * (len(x.dim) - 2)
    return [g.tensor(dim, name=name, data_type=FLOAT) for name in names]


def run_together(graphs, packs):
    """A function that runs the graphs as one program, whose kernels compile side by side."""
    program = jax.jit(lambda packs: [g.execute(p) for g, p in zip(graphs, packs, strict=True)])
    return lambda: jax.device_get(program(packs))


def assert_close(graph, pack, outputs, slack=1):
    expected = graph_reference(graph, pack)
    assert outputs.keys() == expected.keys()
    floats = [t.dtype for t in graph.tensors if t.data_type in (HALF, BFLOAT16)]
    for tensor in graph.outputs:
        assert (outputs[tensor.uid].shape, outputs[tensor.uid].dtype) == (
            tensor.shape,
            tensor.dtype,
        )
        error = relative_error(outputs[tensor.uid], expected[tensor.uid])
        assert error <= slack * error_bound(np.float32, *floats), (tensor, graph)


def assert_match_reference(*graphs, slack=1):
    packs = [random_variant_pack(graph.build()) for graph in graphs]
    for graph, pack, outputs in zip(graphs, packs, run_together(graphs, packs)(), strict=True):
        assert_close(graph, pack, outputs, slack)


@contextlib.contextmanager
def refused(*words, code=ErrorCode.INVALID_VALUE):
    with pytest.raises(GraphError) as caught:
        yield
    assert caught.value.code is code, caught.value
    for word in words:
        assert word in str(caught.value)
