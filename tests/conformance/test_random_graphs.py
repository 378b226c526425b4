"""Seeded graphs of every kind of node, in mixed layouts, against the reference."""

import random

import pytest

from jaxdnn import Graph, generate_strides
from tests.conformance.graphs import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    FLOAT,
    assert_match_reference,
    channel_tensors,
)


def random_graph(seed):
    rng, g = random.Random(seed), Graph(io_data_type=FLOAT, preferred_engine="deterministic")
    rank = rng.randint(3, 5)

    def layout():
        return rng.choice([CHANNELS_FIRST, CHANNELS_LAST, CHANNELS_LAST])[rank]

    def tensor(dim):
        return g.tensor(dim, layout=layout())

    def conv(x):
        groups = rng.choice([1, x.dim[1]])
        taps = [rng.randint(1, 3) for _ in x.dim[2:]]
        w = tensor([groups * rng.choice([1, 2, 8 // groups + 1]), x.dim[1] // groups, *taps])
        options = {"padding": 1, "stride": rng.randint(1, 2)}
        y = g.conv_fprop(x, w, **options)
        if rng.random() < 0.3:
            g.conv_wgrad(g.tanh(y), x, **options).set_dim(w.dim).set_output(True)
            return g.conv_dgrad(y, w, **options).set_dim(x.dim)
        return y

    def batchnorm(x):
        scale, bias = channel_tensors(g, x, "", "")
        y, mean, inv_variance, *_ = g.batchnorm(x, scale, bias, epsilon=0.1)
        saved = rng.choice([{}, {"mean": mean, "inv_variance": inv_variance}])
        dx, dscale, _ = g.batchnorm_backward(tensor(x.dim), x, scale, **saved)
        dscale.set_output(True)
        return rng.choice([y, g.add(dx, y)])

    def broadcast(x):
        other = tensor([rng.choice([1, extent]) for extent in x.dim])
        return rng.choice([g.add, g.mul, g.max, g.swish_backward])(x, other)

    def activation(x):
        return rng.choice([g.gelu, g.elu, g.sigmoid, lambda x: g.relu(x, 0.1, None, 1)])(x)

    y = tensor([rng.randint(1, 3), rng.choice([1, 3, 8]), *rng.choices([3, 4, 5], k=rank - 2)])
    for _ in range(rng.randint(3, 5)):
        y = rng.choice([conv, conv, batchnorm, broadcast, activation])(y)
        g.validate()
        y.set_output(rng.random() < 0.2)
        if rng.random() < 0.2:
            y.set_stride(generate_strides(y.dim, layout()))
    y.set_output(True)
    return g


@pytest.mark.parametrize("seeds", [range(4), range(4, 8)], ids=str)
def test_values_and_that_no_sum_is_left_to_xla_on_a_gpu(seeds):
    graphs = [Graph.deserialize(random_graph(seed).serialize()) for seed in seeds]
    assert_match_reference(*graphs, slack=10)
    for graph in graphs:
        assert not any(row.may_vary for row in graph.explain("sm_90").left_to_xla)
