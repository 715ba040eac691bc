"""The second moments of a layer's inputs, and the factor of them that GPTQ needs."""

from typing import NamedTuple

import torch
from torch import Tensor

from quantplan.runtime.errors import InvalidProblemError

_STRIP = 1024  # rows of the upper triangle that one product fills

# Damping adds to each diagonal element a share of their mean, and a share of itself, which shrinks the correlations:
# the more so, the fewer tokens there are for each feature. GPTQ's usual 1% of the mean fits the calibration text too
# closely. On another kind of text, shares like these take about a quarter off SmolLM2-135M's KL divergence.
_OF_MEAN, _OF_ITSELF = 0.05, 0.2


class Factor(NamedTuple):
    """With its features in `order`, the damped Hessian is `feedback.T @ diag(importance) @ feedback`."""

    order: Tensor
    feedback: Tensor  # lower triangular, with ones on its diagonal
    importance: Tensor  # what a feature's squared error costs, once the later features have made up for it


class Hessian:
    """The sum of `x xᵀ` over the tokens of one input, which several layers may share."""

    def __init__(self, features: int, device: torch.device) -> None:
        self.tokens = 0
        self._upper = torch.zeros(features, features, dtype=torch.float32, device=device)
        self._factors: dict[int, Factor] = {}

    def add(self, inputs: Tensor) -> None:
        """A GPU multiplies 16-bit inputs as they are, and adds in f32."""
        x = inputs.reshape(-1, len(self._upper))
        narrow = x.is_cuda and x.itemsize == 2
        x = x if narrow else x.float()
        for start in range(0, x.shape[1], _STRIP):
            left, right = x[:, start : start + _STRIP].T, x[:, start:]
            product = torch.mm(left, right, out_dtype=torch.float32) if narrow else left @ right
            self._upper[start : start + _STRIP, start:] += product
        self.tokens += len(x)

    @property
    def is_empty(self) -> bool:
        """Whether it has met no input but zeros."""
        return not self._upper.diagonal().any()

    def factor(self, block: int = 1) -> Factor:
        """Order whole blocks of features from the largest inputs to the smallest, which can best make up for others."""
        if block not in self._factors:
            self._factors[block] = self._factored(block)
        return self._factors[block]

    def _factored(self, block: int) -> Factor:
        squares = self._upper.diagonal()
        if not squares.isfinite().all():
            raise InvalidProblemError("expected finite activations, got NaN or infinity: try the model in bf16 or f32")
        blocks = squares.view(-1, block).sum(1).argsort(descending=True, stable=True)
        order = (blocks[:, None] * block + torch.arange(block, device=blocks.device)).flatten()
        backwards = order.flip(0)  # Cholesky's first feature is the one that is rounded last
        matrix = self._upper.triu().div_(squares.max())
        matrix = (matrix + matrix.triu(1).T).index_select(0, backwards).index_select(1, backwards)
        diagonal = matrix.diagonal()
        damping = _OF_MEAN * diagonal.mean() + (_OF_ITSELF + len(order) / self.tokens) * diagonal
        while True:  # Rounding can leave a singular sum indefinite. Enough damping makes the diagonal dominant.
            diagonal += damping
            lower, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                break
            damping *= 10
        pivots = lower.diagonal().clone()
        return Factor(order, lower.div_(pivots).T.flip(0, 1).contiguous(), pivots.flip(0).square())
