"""Validating, building and running a graph, and using it as a JAX function."""

import copy
import json
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdnn
from benchmarks import graph_overhead
from jaxdnn import DataType, ErrorCode, Graph, ScalarType, TensorAttributes
from jaxdnn.testing import random_variant_pack, relative_error
from tests.conformance.graphs import BFLOAT16, FLOAT, HALF, assert_close, conv_bias_relu, refused

BAD_PACK = ErrorCode.INVALID_VARIANT_PACK
XLA_BOUND = 3e-5  # cuDNN's algorithms are less exact than ours


@pytest.fixture(scope="module")
def graph():
    return conv_bias_relu().build()


@pytest.fixture(scope="module")
def arrays(graph):
    return dict(zip("xwb", random_variant_pack(graph).values(), strict=True))


def plain(x, w, b):
    numbers = ("NHWC", "OHWI", "NHWC")
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, precision="highest")
    return jax.nn.relu(y + b.ravel())


def test_a_16_bit_graph_needs_no_intermediate_type():
    g = conv_bias_relu(data_type=jnp.bfloat16).build()
    assert {tensor.data_type for tensor in g.tensors} == {BFLOAT16}
    pack = random_variant_pack(g)
    assert_close(g, pack, g.execute(pack))


def test_untyped_tensors_and_nodes_take_the_graphs_types():
    g = conv_bias_relu(data_type=HALF, intermediate_data_type=FLOAT, compute_data_type=BFLOAT16)
    conv = g.validate().nodes[0]
    assert (conv.get_x().data_type, conv.get_y().data_type) == (HALF, FLOAT)
    assert conv.get_compute_data_type() is BFLOAT16
    with refused("stem", '"x"', "data_type", code=ErrorCode.ATTRIBUTE_NOT_SET):
        conv_bias_relu(data_type=None).validate()


def test_what_was_inferred_is_inferred_again_after_a_change():
    g = conv_bias_relu(data_type=HALF, intermediate_data_type=FLOAT).build()
    g.inputs[0].set_dim([1, 8, 4, 4]).set_stride([128, 16, 4, 1])
    y = g.nodes[0].get_y().set_output(True)
    with refused("changed", "build()"):
        g.execute({})
    g.build()
    assert (y.shape, y.data_type) == ((1, 16, 4, 4), HALF)


def test_one_graphs_output_can_describe_anothers_input():
    first, second = conv_bias_relu().build(), Graph(io_data_type=HALF)
    y = first.outputs[0]
    z = second.neg(y).set_output(True)
    second.build()
    assert (y.shape, y.data_type, z.shape) == ((2, 6, 6, 16), FLOAT, (2, 6, 6, 16))


def test_uids_are_the_lowest_free_ones_and_come_with_the_build():
    g = conv_bias_relu()
    g.inputs[2].set_uid(1)
    assert sum(tensor.has_uid() for tensor in g.validate().tensors) == 1
    assert sorted(tensor.uid for tensor in g.build().tensors) == list(range(6))
    assert g.inputs[2].uid == 1


def test_the_single_steps_come_in_order(arrays):
    g = conv_bias_relu()
    for step in (g.get_ranked_engine_ids, g.create_execution_plans, lambda: g.execute(arrays)):
        with refused("not built"):
            step()
    g.build_operation_graph()
    with refused("no plan", code=ErrorCode.HIPDNN_BACKEND_ERROR):
        g.check_support()
    g.create_execution_plans([jaxdnn.HeuristicMode.A]).check_support()
    with refused("build_plans"):
        g.execute(arrays)
    assert_close(g, arrays, g.build_plans().execute(arrays))


def test_visit_sees_the_graph_and_then_its_nodes(graph):
    seen = []
    graph.visit(seen.append)
    assert [each.get_name() for each in seen] == ["", "stem", "Pointwise_1", "Pointwise_2"]
    assert [t.get_name() for t in seen[1].getNodeInputTensorAttributes()] == ["x", "w"]
    assert [t.get_name() for t in seen[3].getNodeOutputTensorAttributes()] == ["y"]
    assert "name=stem" in repr(graph)


def test_keys_are_tensors_uids_or_names(graph, arrays):
    x, w, _ = graph.inputs
    (y,) = graph.outputs
    pack = {x: arrays["x"], w.uid: arrays["w"], "b": arrays["b"].ravel(), y: np.empty(y.shape)}
    assert relative_error(graph.execute(pack)[y.uid], plain(**arrays)) < XLA_BOUND
    np.testing.assert_array_equal(graph(**arrays), graph.execute(pack)[y.uid])
    np.testing.assert_array_equal(graph(**arrays), jax.jit(graph)(*arrays.values()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: {"w": None}, ['"w"', '"stem"', "no array"]),
        (lambda a: {"x": a["x"].transpose(0, 3, 1, 2)}, ['"x"', "(2, 6, 6, 8)", "memory order"]),
        (lambda a: {"b": a["b"].astype("f2")}, ['"b"', "float32", "float16"]),
        (lambda a: {"b": [0.0] * 16}, ['"b"', "list"]),
        (lambda a: {"b": "zeros"}, ['"b"', "str"]),
        (lambda a: {"bias": a["b"]}, ["no tensor 'bias'", '"b"']),
        (lambda a: {"stem::Y": a["x"]}, ["virtual"]),
        (lambda a: {0: a["x"]}, ["two entries"]),
    ],
)
def test_bad_variant_packs(graph, arrays, change, words):
    with refused(*words, code=BAD_PACK):
        graph.execute(arrays | change(arrays))


def test_a_key_needs_a_uid_or_a_name_of_its_own(graph, arrays):
    with refused("no uid"):
        graph.execute(arrays | {TensorAttributes(): 0})
    g = Graph(io_data_type=FLOAT)
    g.add(g.tensor([1], name="t"), g.tensor([1], name="t")).set_output(True)
    with refused("Several", "uids", code=BAD_PACK):
        g(t=1.0)


def test_runtime_scalars_come_with_the_pack_and_constants_do_not():
    g = Graph(io_data_type=FLOAT)
    gain = g.tensor(TensorAttributes(np.float64(2), ScalarType.RUNTIME_PARAM), name="gain")
    g.add(g.mul(g.tensor([1], name="x"), gain), g.tensor(value=1.0, name="one")).set_output(True)
    assert (g(x=3.0), g(x=3.0, gain=10)) == (7, 31)
    with refused('"one"', "constant", code=BAD_PACK):
        g(x=3.0, one=5.0)


@pytest.mark.parametrize("make", [copy.copy, lambda g: pickle.loads(pickle.dumps(g))])
def test_a_copy_of_a_built_graph_stands_alone(graph, make):
    twin = make(graph)
    assert twin.build().to_json() == graph.to_json()
    twin.neg(twin.outputs[0].set_name("z"))
    assert (len(graph.check_support().nodes), graph.outputs[0].name) == (3, "y")


def edited(change):
    document = json.loads(conv_bias_relu().to_json())
    change(document)
    return Graph.from_json(document)


def test_nodes_are_sorted(arrays):
    g = edited(lambda document: document["nodes"].reverse()).build()
    assert [node.name for node in g.nodes] == ["stem", "Pointwise_1", "Pointwise_2"]


def test_bad_structures():
    with refused("cycle", "Pointwise_1", "Pointwise_2", '"y"'):
        edited(lambda d: d["nodes"][1]["inputs"].update(in_1_tensor_uid=5)).validate()
    with refused("Pointwise_2", "Pointwise_1::OUT_0", "so does"):
        edited(lambda d: d["nodes"][2]["outputs"].update(out_0_tensor_uid=4)).validate()
    with refused("Pointwise_1", "stem::Y", "no node"):
        edited(lambda d: d["nodes"].pop(0)).validate()
    with refused("no output", "set_output"):
        edited(lambda d: d["tensors"][5].update(virtual=True)).build()
    with refused("no nodes"):
        Graph().build()
    g = conv_bias_relu()
    g.neg(g.tensor([3]), name="island")
    with refused("disconnected", "island"):
        g.validate()
    g = conv_bias_relu()
    for tensor in g.inputs[:2]:
        tensor.set_uid(9)
    with refused("Duplicate uid 9", '"x"', '"w"'):
        g.validate()


def test_types_that_cannot_run_are_refused_by_the_build():
    for data_type, word in ((DataType.DOUBLE, "jax_enable_x64"), (DataType.INT4, "INT4")):
        with refused("stem", word, code=ErrorCode.GRAPH_NOT_SUPPORTED):
            conv_bias_relu(data_type=data_type).build()


def test_grad_jvp_and_vmap(graph, arrays):
    def transformed(f, x, w, b):
        gradients = jax.grad(lambda *a: jnp.sum(f(*a) ** 2), (0, 1, 2))(x, w, b)
        tangent = jax.jvp(f, (x, w, b), (x, w, b))[1]
        return (
            *gradients,
            tangent,
            jax.vmap(f, (0, None, 0))(jnp.stack([x, -x]), w, jnp.stack([b, b])),
        )

    got, expected = (
        jax.jit(transformed, static_argnums=0)(f, *arrays.values()) for f in (graph, plain)
    )
    assert max(map(relative_error, got, expected)) < XLA_BOUND


def test_a_pack_with_tensors_as_keys_can_be_differentiated():
    g = Graph(io_data_type=FLOAT)
    a, b = g.tensor([1]), g.tensor([1])
    y = g.mul(a, b).set_output(True)
    g.build()
    assert jax.grad(lambda pack: g.execute(pack)[y.uid][0])({a: 2.0, b: 5.0}) == {a: 5, b: 2}


@pytest.mark.parametrize("intermediate", [None, FLOAT])
def test_conv_bias_relu_is_one_gpu_kernel(intermediate):
    g = conv_bias_relu([8, 64, 56, 56], [128, 64, 3, 3], BFLOAT16)
    g.set_intermediate_data_type(intermediate).build()
    assert len(g.explain(arch="sm_90").kernels) == 1


def test_a_graph_makes_the_kernel_that_fuse_does():
    g = graph_overhead.build_chain(3, [8, 64, 56, 56], BFLOAT16)
    shapes = [
        jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in (*(t.shape for t in g.inputs[:2]), [64])
    ]
    fused = jaxdnn.explain(jaxdnn.fuse(graph_overhead.conv_bias_relu), *shapes, arch="sm_90")
    (ours,), (theirs,) = g.explain(arch="sm_90").kernels, fused.kernels
    assert (ours.solver, ours.bytes_moved) == (theirs.solver, theirs.bytes_moved)
    assert ours.problem.conv == theirs.problem.conv
    # A graph also rounds its virtual tensors to their declared type.
    steps = [[op.name for op in each.problem.epilogue.ops] for each in (ours, theirs)]
    steps[0].remove("round_bfloat16")
    assert steps[0] == steps[1]


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_float_is_true_float32_unless_the_graph_asks(arrays, allow_tf32):
    g = conv_bias_relu(allow_tf32=allow_tf32, preferred_engine="xla").build()
    assert ("HIGHEST" in jax.jit(g).lower(*arrays.values()).as_text()) != allow_tf32


@pytest.mark.parametrize("page", ["graphs.md", "from-hipdnn-or-cudnn.md"])
def test_the_manuals_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
