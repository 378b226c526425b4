"""A plain training step and inference for the models: SGD with momentum on cross-entropy."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.models import Case, Network

OPTIMIZER = optax.sgd(0.01, momentum=0.9)

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]


class State(NamedTuple):
    params: Any
    batch_stats: Any
    optimizer: Any


class Batch(NamedTuple):
    inputs: jax.Array
    labels: jax.Array


def unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def shapes(case: Case) -> tuple[State, Batch]:
    """The step's arguments as `ShapeDtypeStruct`s, which is enough to trace or compile it."""
    inputs = jax.ShapeDtypeStruct(case.input_shape, case.model.dtype)

    def initialise(inputs: jax.Array) -> tuple[State, Batch]:
        logits, variables = case.model.init_with_output(jax.random.key(0), inputs, train=False)
        params = variables["params"]
        state = State(params, variables.get("batch_stats", {}), OPTIMIZER.init(params))
        return state, Batch(inputs, jnp.zeros(logits.shape[:-1], jnp.int32))

    return jax.eval_shape(initialise, inputs)


def initial_state(like: State, seed: int = 0) -> State:
    """He initialisation, on the host: compiling `model.init` outlasts the benchmark itself."""
    random = np.random.default_rng(seed)

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-1].key
        if name == "kernel":
            deviation = math.sqrt(2 / math.prod(leaf.shape[:-1]))
            return deviation * random.standard_normal(leaf.shape, np.float32)
        if name == "scale" and path[-2].key.startswith("BranchNorm"):
            # At 1, a deep ResNet's gradients are chaotic, and no two roundings of them agree.
            return np.full(leaf.shape, 0.1, leaf.dtype)
        constants = {"scale": 1, "var": 1, "bias": 0, "mean": 0, "layer_scale": 1e-6}
        return np.full(leaf.shape, constants[name], leaf.dtype)

    params, batch_stats = jax.tree.map_with_path(draw, (like.params, like.batch_stats))
    momenta = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like.optimizer)
    return State(params, batch_stats, momenta)


@functools.partial(jax.jit, static_argnums=(0, 1))
def random_batch(like: Batch, classes: int, seed: int = 0) -> Batch:
    first, second = jax.random.split(jax.random.key(seed))
    return Batch(
        jax.random.normal(first, like.inputs.shape).astype(like.inputs.dtype),
        jax.random.randint(second, like.labels.shape, 0, classes, like.labels.dtype),
    )


def arguments(case: Case, seed: int = 0) -> tuple[State, Batch]:
    state, batch = shapes(case)
    state = jax.device_put(initial_state(state, seed))
    return state, random_batch(batch, case.model.classes, seed)


def make_step(model: Network, around_loss: Transform = unchanged) -> Callable[..., Any]:
    """`step(state, batch) -> (state, loss)`, to be jitted with `donate_argnums=0`."""

    def loss(params: Any, batch_stats: Any, batch: Batch) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": batch_stats}
        logits, updated = model.apply(variables, batch.inputs, train=True, mutable="batch_stats")
        losses = optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), batch.labels
        )
        return losses.mean(), updated["batch_stats"]

    def step(state: State, batch: Batch) -> tuple[State, jax.Array]:
        differentiated = jax.value_and_grad(around_loss(loss), has_aux=True)
        (value, batch_stats), gradients = differentiated(state.params, state.batch_stats, batch)
        updates, optimizer = OPTIMIZER.update(gradients, state.optimizer)
        return State(optax.apply_updates(state.params, updates), batch_stats, optimizer), value

    return step


def make_inference(model: Network) -> Callable[..., Any]:
    """`infer(state, batch) -> logits`."""

    def infer(state: State, batch: Batch) -> Any:
        variables = {"params": state.params, "batch_stats": state.batch_stats}
        return model.apply(variables, batch.inputs, train=False)

    return infer
