"""The constants of a layer's convolution and gates."""

from typing import NamedTuple

from torch import Tensor

L2_EPSILON = 1e-6  # added under the square root in the L2 norm of a query or a key


class GateWeights(NamedTuple):
    """They are derived once from the layer's weights, and the tensors are float32."""

    taps: Tensor  # [taps, channels]
    decay_rate: Tensor  # [value heads]; negative
    decay_bias: Tensor  # [value heads]
    l2_weight: Tensor  # [key size]; turns an RMS norm into an L2 norm
    max_strength: float
