"""JSON and FlatBuffers. The files in stored/ must open in every later release: never edit them."""

import json
import random
import struct
from pathlib import Path

import flatbuffers
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdnn
from jaxdnn import ConvolutionMode, DataType, ErrorCode, Graph, GraphError, TensorAttributes
from jaxdnn.graph.formats.schema import NODE_TABLES
from jaxdnn.graph.nodes import KINDS
from jaxdnn.graph.nodes.pointwise import input_count
from jaxdnn.testing import max_across_nodes
from tests.conformance.graphs import (
    BFLOAT16,
    FLOAT,
    HALF,
    assert_match_reference,
    channel_tensors,
    conv_bias_relu,
    refused,
)

STORED = Path(__file__).parent / "stored"
BAD_FORMAT = ErrorCode.UNSUPPORTED_GRAPH_FORMAT
round_trips = pytest.mark.parametrize(
    "reload",
    [lambda g: Graph.from_json(g.to_json()), lambda g: Graph.deserialize(g.serialize())],
    ids=["json", "binary"],
)


def every_kind():
    """What stored/every_kind.* hold."""
    g = Graph("évery kind", FLOAT, FLOAT, preferred_engine="MIOPEN_ENGINE")
    g.set_workspace_limit(2**30)
    x, w = g.tensor([2, 4, 6], name="x", uid=-7), g.tensor([4, 2, 2], name="w", layout="NLC")
    scale, bias, *running = channel_tensors(g, x, "scale", "bias", "mean", "variance")
    geometry = {"pre_padding": 1, "dilation": 2, "convolution_mode": "convolution"}
    y = g.conv_fprop(x, w, **geometry)
    attributes = jaxdnn.BatchnormAttributes(epsilon=np.float64(1e-3))
    attributes.set_previous_running_stats(*running, g.tensor(value=0.1, is_pass_by_value=True))
    z, mean, inv_variance, *next_running = g.batchnorm(y, scale, bias, attributes)
    z = g.max(g.relu(z, 1 / 3, -0.1, 6), g.batchnorm_inference(y, mean, inv_variance, scale, bias))
    z = g.batchnorm_inference_variance_ext(z, *running, scale, bias, 0.5)
    dy, dscale, _ = g.batchnorm_backward(z, y, scale, mean=mean, inv_variance=inv_variance)
    dx = g.conv_dgrad(dy, w, **geometry).set_dim(x.dim)
    dw = g.conv_wgrad(dy, x, **geometry).set_dim(w.dim)
    for tensor in (*next_running, dscale, dx, dw):
        tensor.set_output(True)
    return g


def dgrad(**options):
    g = Graph(io_data_type=FLOAT)
    dy = g.tensor([2, 6, 4, 5], uid=70, name="dy", layout="NHWC")
    w = g.tensor([6, 3, 3, 2], uid=71, data_type=HALF)
    geometry = {"pre_padding": [1, 0], "post_padding": [0, 2], "stride": [2, 1], "dilation": [1, 3]}
    g.conv_dgrad(dy, w, **geometry, **options).set_uid(72).set_output(True)
    return g


def document_of(graph):
    return json.loads(graph.to_json())


@round_trips
def test_a_dgrad_node_comes_back_whole(reload):
    original = dgrad(name="up", compute_data_type=HALF, convolution_mode="convolution")
    loaded = reload(original)
    (node,) = loaded.nodes
    assert type(node) is jaxdnn.ConvDgradAttributes
    assert (node.get_name(), node.get_compute_data_type()) == ("up", HALF)
    assert node.get_convolution_mode() is ConvolutionMode.CONVOLUTION
    assert (node.get_pre_padding(), node.get_post_padding()) == ([1, 0], [0, 2])
    assert (node.get_stride(), node.get_dilation()) == ([2, 1], [1, 3])
    ports = [node.get_dy(), node.get_w(), node.get_dx()]
    assert ports == node.inputs + node.outputs == loaded.tensors
    assert [(t.uid, t.data_type, t.dim, t.stride) for t in ports] == [
        (70, FLOAT, [2, 6, 4, 5], [120, 1, 30, 6]),
        (71, HALF, [6, 3, 3, 2], [18, 6, 2, 1]),
        (72, FLOAT, [2, 3, 8, 6], [144, 1, 18, 3]),
    ]
    assert "name=up" in repr(node)
    assert loaded.build().to_json() == original.to_json()


@round_trips
def test_defaults_and_empty_names_come_back(reload):
    original = dgrad()
    original.nodes[0].set_name("")
    (node,) = reload(reload(original).build()).nodes
    assert (node.get_name(), node.get_w().get_name(), node.get_compute_data_type()) == (
        "",
        "",
        FLOAT,
    )
    assert node.get_convolution_mode() is ConvolutionMode.CROSS_CORRELATION


@pytest.mark.parametrize(("index", "port"), [(0, "dy"), (1, "w"), (2, "dx")])
def test_a_missing_tensor_is_named(index, port):
    document = document_of(dgrad(name="up"))
    del document["tensors"][index]
    with refused('conv_dgrad "up"', f"its {port} ", f"uid {70 + index}"):
        Graph.from_json(document)


@round_trips
def test_every_field_survives(reload):
    document = document_of(every_kind().set_allow_tf32())
    assert {node["type"] for node in document["nodes"]} == set(KINDS)
    document |= {
        "preferred_engine_id": 0,
        "is_override_shape_enabled": True,
        "min_required_engine_api_version": {"major": 1, "minor": 2, "patch": 3},
        "id": "00112233-4455-6677-8899-aabbccddeeff",
    }
    document["tensors"][0] |= {"alignment": 0x80, "ragged_offset_tensor_uid": 0, "name": '"\0\n'}
    document["nodes"][1]["inputs"]["peer_stats_tensor_uid"] = [1, 2]
    assert document_of(reload(Graph.from_json(document))) == document


@round_trips
def test_every_mode_type_and_scalar_survives(reload):
    g = Graph(io_data_type=FLOAT)
    x = g.tensor([2])
    halves = [dtype(-1.5) for dtype in (np.float16, jnp.bfloat16)]
    for value in [0.0, -np.inf, np.float64(1 / 3), np.uint8(255), -5, 2**62 + 1, True, *halves]:
        g.add(x, TensorAttributes(value))
    for data_type in list(DataType)[1:]:
        g.identity(x).set_data_type(data_type)
    for mode in list(jaxdnn.PointwiseMode)[1:]:
        g.pointwise(*[x] * input_count(mode), mode=mode, axis=0)
    loaded = reload(g)
    assert repr(loaded) == repr(g)
    assert list(map(repr, loaded.tensors)) == list(map(repr, g.tensors))


def test_the_stored_files_open_and_run():
    loaded = [
        Graph.from_json((STORED / "every_kind.json").read_bytes()),
        Graph.deserialize((STORED / "every_kind.bin").read_bytes()),
    ]
    assert [document_of(g) for g in loaded] == [document_of(every_kind())] * 2
    assert_match_reference(loaded[1], slack=3)


def test_json_is_spelt_as_hipdnn_spells_it():
    document = document_of(every_kind())
    conv, norm, relu, _, maximum = document["nodes"][:5]
    assert conv["parameters"]["conv_mode"] == "CONVOLUTION"
    assert (conv["type"], conv["compute_data_type"]) == ("ConvolutionFwdAttributes", "float")
    assert (conv["inputs"]["x_tensor_uid"], norm["inputs"]["peer_stats_tensor_uid"]) == (-7, [])
    assert (relu["inputs"]["relu_lower_clip"], relu["inputs"]["swish_beta"]) == (-0.1, None)
    assert maximum["inputs"]["operation"] == "max_op"
    assert {"value_type": "Float32Value", "value": 0.1}.items() <= document["tensors"][6].items()
    plain = document_of(conv_bias_relu())
    assert "preferred_engine_id" not in plain
    assert plain["intermediate_data_type"] == "unset"


def rewritten(value, change):
    if isinstance(value, list):
        return [rewritten(each, change) for each in value]
    if isinstance(value, dict):
        return change({key: rewritten(each, change) for key, each in value.items()})
    return value


def sparse(table):
    defaults = {"alignment": 16, "peer_stats_tensor_uid": [], "virtual": False}
    return {key: value for key, value in table.items() if value != defaults.get(key)}


def older(table):
    if "inputs" in table:
        del table["compute_data_type"]
    return {key.replace("_data_type", "_type"): value for key, value in table.items()}


@pytest.mark.parametrize(
    "respell",
    [
        lambda d: "\ufeff" + json.dumps(d),
        lambda d: json.dumps(d, ensure_ascii=False).encode("utf-8-sig"),
        lambda d: json.dumps(d, ensure_ascii=False).encode("utf-16"),
        lambda d: json.dumps(d, indent="\t").replace("\n", "\r\n"),
        lambda d: rewritten(d, lambda t: dict(reversed(t.items()))),
        lambda d: rewritten(d, lambda t: t | {"note": [1]}),
        lambda d: rewritten(d, sparse),
        lambda d: rewritten(d, older),
        lambda d: json.dumps(d).replace('"uid": 1,', '"uid": 1.0,'),
    ],
)
def test_other_spellings_make_no_difference(respell):
    document = document_of(every_kind())
    assert document_of(Graph.from_json(respell(document))) == document


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["tensors"][1].update(dims="${case.dims}"), ["tensors[1].dims", "template"]),
        (lambda d: d["tensors"][0].update(data_type="real"), ["data_type", "bfloat16"]),
        (lambda d: d["tensors"][0].update(virtual="false"), ["true or false"]),
        (lambda d: d["tensors"][0].update(dims=[2, 4.5, 6]), ["integers"]),
        (lambda d: d["tensors"][0].update(uid=2**63), ["64-bit"]),
        (lambda d: d["tensors"][0].pop("uid"), ["tensors[0].uid"]),
        (lambda d: d["tensors"][6].update(value="0.1"), ["Float32Value"]),
        (lambda d: d["tensors"][6].pop("value_type"), ["value_type"]),
        (lambda d: d["nodes"][2]["inputs"].update(operation="rellu"), ["nodes[2].inputs"]),
        (lambda d: d["nodes"][0].pop("type"), ["nodes[0].type"]),
        (lambda d: d.update(preferred_engine_id=1.5639897569456e18), ["preferred_engine_id"]),
        (lambda d: d.pop("nodes"), ["no hipDNN graph"]),
    ],
)
def test_bad_json_says_where(change, words):
    document = document_of(every_kind())
    change(document)
    with refused(*words, code=BAD_FORMAT):
        Graph.from_json(document)


def test_a_duplicate_uid_or_an_absent_port_is_not_guessed_at():
    document = document_of(dgrad())
    del document["nodes"][0]["inputs"]["w_tensor_uid"]
    with refused("w tensor", code=ErrorCode.ATTRIBUTE_NOT_SET):
        Graph.from_json(document).validate()
    document["tensors"][1]["uid"] = 70
    with refused("Duplicate uid 70"):
        Graph.from_json(document)


class ByHand:
    """Writes FlatBuffers by slot number, without jaxdnn's description of the schema."""

    def __init__(self):
        self.builder = flatbuffers.Builder()

    def longs(self, *values):
        return "UOffsetTRelative", self.builder.CreateNumpyVector(np.int64(values))

    def tables(self, *tables):
        self.builder.StartVector(4, len(tables), 4)
        for _, offset in reversed(tables):
            self.builder.PrependUOffsetTRelative(offset)
        return "UOffsetTRelative", self.builder.EndVector()

    def table(self, *slots):
        self.builder.StartObject(len(slots))
        for index, slot in enumerate(slots):
            if slot:
                getattr(self.builder, f"Prepend{slot[0]}Slot")(index, slot[1], 0)
        return "UOffsetTRelative", self.builder.EndObject()

    def graph(self, tensors, nodes):
        float_type = ("Int8", 1)
        root = self.table(None, float_type, None, None, self.tables(*tensors), self.tables(*nodes))
        self.builder.Finish(root[1])
        return bytes(self.builder.Output())


def test_binary_slots_and_stored_numbers():
    h = ByHand()
    tensors = [
        h.table(("Int64", uid), None, ("Int8", data_type), h.longs(n, n, 1), h.longs(1, 1, n))
        for uid, data_type, n in [(0, 12, 5), (8, 14, 3), (9, 2, 2)]
    ]
    vectors = [h.longs(value) for value in (0, 1, 1, 3)]
    wgrad = h.table(("Int64", 0), ("Int64", 8), ("Int64", 9), *vectors, ("Int8", 1))
    g = Graph.deserialize(h.graph(tensors, [h.table(None, ("Int8", 3), ("Uint8", 7), wgrad)]))
    (node,) = g.validate().nodes
    assert (node.get_x().dim, node.get_x().stride) == ([1, 1, 5], [5, 5, 1])
    assert [t.data_type for t in g.tensors] == [DataType.FP6_E2M3, DataType.INT4, HALF]
    assert (node.get_dy().uid, node.get_dw().uid, node.get_compute_data_type()) == (8, 9, BFLOAT16)
    assert (node.get_post_padding(), node.get_dilation()) == ([1], [3])
    assert node.get_convolution_mode() is ConvolutionMode.CONVOLUTION


def test_an_older_binary_node_has_no_slot_for_its_compute_type():
    h = ByHand()
    tensors = [h.table(("Int64", uid), None, ("Int8", 1), h.longs(1), h.longs(3)) for uid in (4, 5)]
    exp = h.table(("Int8", 16), *[None] * 4, ("Int64", 4), None, None, ("Int64", 5))
    (node,) = Graph.deserialize(h.graph(tensors, [h.table(None, ("Uint8", 2), exp)])).nodes
    assert (node.get_mode().name, node.get_in_0().uid, node.get_out_0().uid) == ("EXP", 4, 5)
    assert node.get_compute_data_type() is DataType.NOT_SET


def test_a_present_node_without_attributes_is_not_taken_for_an_older_one():
    h, tags = ByHand(), range(9, 17)
    nodes = [h.table(None, ("Int8", 2), ("Uint8", tag)) for tag in tags]
    loaded = Graph.deserialize(h.graph([], nodes)).nodes
    assert [node.table for node in loaded] == [NODE_TABLES[tag] for tag in tags]


def test_other_kinds_of_node_load_but_neither_build_nor_save():
    h = ByHand()
    binary = h.graph([], [h.table(None, None, ("Uint8", tag)) for tag in (11, 5)])
    text = '{"tensors": [], "nodes": [{"type": "LayernormAttributes", "inputs": {"x": 3}}]}'
    for g in (Graph.deserialize(binary), Graph.from_json(text)):
        assert max_across_nodes(g, FLOAT) == 1e-4
        for step in (g.build, g.to_json, g.serialize):
            with refused("LayernormAttributes", code=ErrorCode.GRAPH_NOT_SUPPORTED):
                step()


def test_a_graph_saved_with_a_plan_opens():
    builder = flatbuffers.Builder()
    blob = builder.CreateByteVector(dgrad().serialize())
    builder.StartObject(2)
    builder.PrependUOffsetTRelativeSlot(0, blob, 0)
    builder.Finish(builder.EndObject(), b"HDGP")
    assert Graph.from_binary(builder.Output()).to_json() == dgrad().to_json()


def test_truncated_and_foreign_bytes_are_refused():
    data, text = dgrad().serialize(), dgrad().to_json()
    foreign = [bytes(64), b"\xff" * 64, text.encode().ljust(4096), struct.pack("<4I", 4, 0, 0, 0)]
    for bad in [*(data[:size] for size in range(len(data))), *foreign, text, None]:
        with refused(code=BAD_FORMAT):
            Graph.deserialize(bad)
    for bad in (text[:-1], "", "[]", "null", data, "[" * 100_000):
        with refused(code=BAD_FORMAT):
            Graph.from_json(bad)


def test_damage_raises_nothing_but_graph_errors():
    data, generator, refusals = every_kind().serialize(), random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.randrange(256)
        try:
            Graph.deserialize(damaged).set_workspace_limit(None).build().to_json()
        except GraphError:
            refusals += 1
    assert refusals > 50
