"""The batchnorm nodes: training, the two forms of inference, and the backward pass."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdnn.fusion.hints import as_activation
from jaxdnn.graph.enums import DataType
from jaxdnn.graph.errors import ErrorCode
from jaxdnn.graph.layout import channels_last
from jaxdnn.graph.nodes.base import Node, Options, Values
from jaxdnn.graph.nodes.fields import Port
from jaxdnn.ops.batch_norm import batch_norm

DEFAULT_EPSILON = 1e-5
_ACTIVATIONS = ("x", "y", "dy", "dx")
_SCALARS = ("epsilon", "momentum")
_RUNNING = ("prev_running_mean", "prev_running_variance", "momentum")


class _Batchnorm(Node):
    """Every port but the activations and the scalars has one value for each channel."""

    # Ports of which a node has all or none.
    together: ClassVar[tuple[str, ...]] = ()

    @property
    def count(self) -> int:
        """Values in each channel."""
        return self.get("x").get_volume() // self.get("x").dim[1]

    def infer(self) -> None:
        x = self.get("x")
        if len(x.dim) < 2:
            raise self.error(f"{self.describe('x')} needs N and C.")
        missing = [port for port in self.together if not self.get(port)]
        if 0 < len(missing) < len(self.together):
            raise self.error(
                f"it takes {', '.join(self.together)} together, and lacks {', '.join(missing)}.",
                ErrorCode.ATTRIBUTE_NOT_SET,
            )
        per_channel = [1, x.dim[1]] + [1] * (len(x.dim) - 2)
        for port in self.ports:
            if port.many or not self.get(port.name):
                continue
            if port.is_output and port.name in _ACTIVATIONS:
                self.settle(port.name, x.dim, x.order)
            elif port.is_output:
                self.settle(port.name, per_channel, channels_last(len(x.dim)))
            else:
                self._check_input(port.name, per_channel)

    def _check_input(self, port: str, per_channel: list[int]) -> None:
        tensor, x = self.get(port), self.get("x")
        if port in _SCALARS:
            if tensor.get_volume() != 1:
                raise self.error(f"{self.describe(port)} must be a scalar.")
            if port == "epsilon" and tensor.value is not None and not tensor.value >= 0:
                raise self.error(f"epsilon must not be negative, got {tensor.value}.")
            return
        allowed = [x.dim] if port in _ACTIVATIONS else [per_channel, per_channel[:2], x.dim[1:2]]
        if tensor.dim not in allowed:
            raise self.error(
                f"{self.describe(port)} should have dim {allowed[0]}, to suit {self.describe('x')}."
            )

    def own_type(self, port: str) -> DataType:
        if port in _ACTIVATIONS:
            return DataType.NOT_SET
        return DataType.DOUBLE if self.work_dtype == np.float64 else DataType.FLOAT

    def unsupported(self) -> str | None:
        if self._values.get("peer_stats"):
            return "peer_stats is not supported: shard the graph's arrays instead"
        return None

    def _read(self, values: Values, *ports: str) -> list[Any]:
        """In the work type, and shaped to broadcast against x's array."""
        x, arrays = self.get("x"), []
        per_channel = [
            extent if axis == 1 else 1 for axis, extent in zip(x.order, x.shape, strict=True)
        ]
        for port in ports:
            if port in _ACTIVATIONS:
                array = jnp.asarray(values.read(self.get(port), self.work_dtype, x.order))
                arrays.append(as_activation(array, x.order.index(1)))
            else:
                array = values.read(self.get(port), self.work_dtype)
                arrays.append(array.reshape(() if port in _SCALARS else per_channel))
        return arrays

    def _write(self, values: Values, **arrays: Any) -> None:
        for port, array in arrays.items():
            if tensor := self.get(port):
                if port in _ACTIVATIONS:
                    values.write(tensor, array, self.get("x").order)
                else:
                    values.write(tensor, array.reshape(tensor.shape), tensor.order)

    def _normalise(
        self, values: Values, scale: Any, bias: Any, epsilon: Any, options: Options
    ) -> tuple[Any, Any, Any]:
        """y, and the batch's mean and biased variance in the shape of `scale`."""
        x = self.get("x")
        # batch_norm rounds y to x's type, so x is widened for a y of any other.
        same_type = self.outputs[0].dtype == x.dtype and x.dtype.itemsize == 2
        array = values.read(x, x.dtype if same_type else self.work_dtype)
        y, mean, variance = batch_norm(
            jnp.asarray(array),
            scale.ravel(),
            bias.ravel(),
            axis=x.order.index(1),
            epsilon=epsilon,
            engine=options.engine,
        )
        return y, mean.reshape(scale.shape), variance.reshape(scale.shape)


class BatchnormAttributes(_Batchnorm):
    op = "batchnorm"
    stem = "Batchnorm"
    table = "BatchnormAttributes"
    fields = (
        Port("x"),
        Port("scale"),
        Port("bias"),
        Port("epsilon"),
        Port("peer_stats", many=True),
        *(Port(name, optional=True) for name in _RUNNING),
        Port("y", is_output=True),
        Port("mean", is_output=True, optional=True),
        Port("inv_variance", is_output=True, optional=True),
        Port("next_running_mean", is_output=True, optional=True),
        Port("next_running_variance", is_output=True, optional=True),
    )

    def set_previous_running_stats(self, mean: Any, variance: Any, momentum: Any) -> Self:
        return self.update(dict(zip(_RUNNING, (mean, variance, momentum), strict=True)))

    def wanted_outputs(self) -> Sequence[str]:
        return self.output_ports if all(map(self.get, _RUNNING)) else self.output_ports[:3]

    def infer(self) -> None:
        super().infer()
        if self.count < 2:
            raise self.error(f"{self.describe('x')} has one value a channel; training needs more.")
        wants_running = self.get("next_running_mean") or self.get("next_running_variance")
        if wants_running and not all(map(self.get, _RUNNING)):
            raise self.error(
                f"its running statistics need {', '.join(_RUNNING)}.", ErrorCode.ATTRIBUTE_NOT_SET
            )

    def lower(self, values: Values, options: Options) -> None:
        scale, bias, epsilon = self._read(values, "scale", "bias", "epsilon")
        y, mean, variance = self._normalise(values, scale, bias, epsilon, options)
        self._write(values, y=y, mean=mean, inv_variance=lax.rsqrt(variance + epsilon))
        if all(map(self.get, _RUNNING)):
            old_mean, old_variance, momentum = self._read(values, *_RUNNING)
            unbiased = variance * (self.count / (self.count - 1))
            self._write(
                values,
                next_running_mean=(1 - momentum) * old_mean + momentum * mean,
                next_running_variance=(1 - momentum) * old_variance + momentum * unbiased,
            )


class _Inference(_Batchnorm):
    def _inv_variance(self, values: Values) -> Any:
        raise NotImplementedError

    def lower(self, values: Values, options: Options) -> None:
        x, mean, scale, bias = self._read(values, "x", "mean", "scale", "bias")
        self._write(values, y=(x - mean) * (scale * self._inv_variance(values)) + bias)


class BatchnormInferenceAttributes(_Inference):
    op = "batchnorm_inference"
    stem = "BatchnormInference"
    table = "BatchnormInferenceAttributes"
    fields = (
        *map(Port, ("x", "mean", "inv_variance", "scale", "bias")),
        Port("y", is_output=True),
    )

    def _inv_variance(self, values: Values) -> Any:
        return self._read(values, "inv_variance")[0]


class BatchnormInferenceAttributesVarianceExt(_Inference):
    op = "batchnorm_inference_variance_ext"
    stem = "BatchnormInferenceVarianceExt"
    table = "BatchnormInferenceAttributesVarianceExt"
    fields = (
        *map(Port, ("x", "mean", "variance", "scale", "bias")),
        Port("y", is_output=True),
        Port("epsilon"),
    )

    def _inv_variance(self, values: Values) -> Any:
        variance, epsilon = self._read(values, "variance", "epsilon")
        return lax.rsqrt(variance + epsilon)


class BatchnormBackwardAttributes(_Batchnorm):
    op = "batchnorm_backward"
    stem = "BatchnormBackward"
    table = "BatchnormBackwardAttributes"
    fields = (
        Port("dy"),
        Port("x"),
        Port("mean", optional=True),
        Port("inv_variance", optional=True),
        Port("scale"),
        Port("peer_stats", many=True),
        *(Port(name, is_output=True) for name in ("dx", "dscale", "dbias")),
    )
    together = ("mean", "inv_variance")

    def set_saved_mean_and_inv_variance(self, mean: Any, inv_variance: Any) -> Self:
        return self.set_mean(mean).set_inv_variance(inv_variance)

    def lower(self, values: Values, options: Options) -> None:
        dy, x, scale = self._read(values, "dy", "x", "scale")
        if self.get("mean"):
            mean, inv_variance = self._read(values, "mean", "inv_variance")
        else:
            _, mean, variance = self._normalise(values, scale, scale, DEFAULT_EPSILON, options)
            inv_variance = lax.rsqrt(variance + DEFAULT_EPSILON)
        axes = tuple(axis for axis, position in enumerate(self.get("x").order) if position != 1)
        normalised = (x - mean) * inv_variance
        dbias = jnp.sum(dy, axes, keepdims=True)
        dscale = jnp.sum(dy * normalised, axes, keepdims=True)
        dx = (dy - dbias / self.count - normalised * (dscale / self.count)) * (scale * inv_variance)
        self._write(values, dx=dx, dscale=dscale, dbias=dbias)
