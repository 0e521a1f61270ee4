"""What a gated MLP does between its two products."""

import math
from typing import NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + lift). One formula serves every family."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0  # if not 0, first the gate is kept under it, and up between it and its negative
    lift: float = 0.0


SILU = Activation()
# In its tanh form, since (1 + tanh(x)) / 2 is sigmoid(2 * x).
GELU = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


class ExpertForm(NamedTuple):
    """What experts need beside their matrices. Biases are [expert][output], in the model's dtype."""

    activation: Activation = SILU
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    weighs_inputs: bool = False  # a share multiplies an expert's input, and not its result

    @property
    def is_swiglu(self) -> bool:
        return self.activation == SILU and self.gate_up_bias is None and not self.weighs_inputs


SWIGLU = ExpertForm()
