"""SOAP: AdamW in the eigenbasis of each weight matrix's gradient covariances (Vyas et al., ICLR 2025).

`benchmarks/optimisers.py` compares it with torch's optimisers. The networks are so small that the number of tensor
operations determines the cost of a step, so all weights lie in one buffer.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

_MAX_ROTATED_SIZE = 300
"""A longer axis is not rotated, as its covariance and eigendecomposition would cost too much."""
_MAX_GRADIENT_NORM = 2.0


def _get_matrix_shape(parameter: Tensor) -> tuple[int, ...]:
    if parameter.is_complex():
        return 1, 2 * parameter.numel()
    return (len(parameter), parameter[0].numel()) if parameter.ndim > 1 else ()


def _flatten_to_real(parameter: Tensor) -> Tensor:
    return (torch.view_as_real(parameter) if parameter.is_complex() else parameter).detach().flatten()


def _view_like(values: Tensor, parameter: Tensor) -> Tensor:
    return (torch.view_as_complex(values.view(-1, 2)) if parameter.is_complex() else values).view_as(parameter)


class _Eigenbasis:
    """The eigenvectors of a moving average of G G^T, for gradients G [matrices, rows, columns]."""

    def __init__(self, gradients: Tensor) -> None:
        matrix_count, size = gradients.shape[:2]
        self.enabled = 1 < size <= _MAX_ROTATED_SIZE
        self.axes = torch.eye(size if self.enabled else 0, device=gradients.device).repeat(matrix_count, 1, 1)
        self.covariance = torch.zeros_like(self.axes)

    def update_covariance(self, gradients: Tensor) -> None:
        if self.enabled:
            self.covariance.baddbmm_(gradients, gradients.mT, beta=0.97)

    def update_axes(self) -> None:
        if self.enabled:
            covariance = self.covariance.double()
            scale = covariance.diagonal(dim1=1, dim2=2).amax(1)[:, None, None] + 1e-300
            jitter = torch.linspace(1e-9, 2e-9, covariance.shape[1], device=covariance.device).diag()
            self.axes = torch.linalg.eigh(covariance / scale + jitter)[1].float()


class _MatrixGroup:
    """The weight matrices of one shape, as views [matrices, rows, columns] of the optimiser's buffers."""

    def __init__(self, gradient: Tensor, momentum: Tensor) -> None:
        self.gradient, self.momentum = gradient, momentum
        self.row_basis, self.column_basis = _Eigenbasis(gradient), _Eigenbasis(gradient.mT)

    def rotate(self, values: Tensor, inverse: bool = False) -> None:
        rotated = values
        if self.row_basis.enabled:
            rotated = torch.bmm(self.row_basis.axes if inverse else self.row_basis.axes.mT, rotated)
        if self.column_basis.enabled:
            rotated = torch.bmm(rotated, self.column_basis.axes.mT if inverse else self.column_basis.axes)
        values.copy_(rotated)

    def update_bases(self, update_axes: bool) -> None:
        self.row_basis.update_covariance(self.gradient)
        self.column_basis.update_covariance(self.gradient.mT)
        if update_axes:
            self.rotate(self.momentum, inverse=True)
            self.row_basis.update_axes()
            self.column_basis.update_axes()
            self.rotate(self.momentum)


class SOAP:
    """Updates a matrix by W <- (1 - lr decay) W - lr L adam(L^T G R) R^T, and any other parameter by Adam.

    L and R are the eigenvectors of moving averages of G G^T and G^T G, for the gradient G.

    Args:
        parameters: They become views of one buffer, until `release_parameters` is called.
        weight_decay: The decoupled weight decay of the matrices.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float) -> None:
        # Complex parameters come first, as their views need even offsets.
        self.parameters = sorted(
            parameters, key=lambda each: (each.is_complex(), _get_matrix_shape(each)), reverse=True
        )
        flattened = list(map(_flatten_to_real, self.parameters))
        self.weights, sizes = torch.cat(flattened), list(map(len, flattened))
        self.gradient, self.momentum, self.second_moment = (torch.zeros_like(self.weights) for _ in range(3))
        for parameter, weights, gradient in zip(self.parameters, self.weights.split(sizes), self.gradient.split(sizes)):
            parameter.data, parameter.grad = _view_like(weights, parameter), _view_like(gradient, parameter)
        self.groups, start = list[_MatrixGroup](), 0
        for shape, matrices in groupby(self.parameters, _get_matrix_shape):
            if shape:
                end = start + len(list(matrices)) * shape[0] * shape[1]
                views = (buffer[start:end].view(-1, *shape) for buffer in (self.gradient, self.momentum))
                self.groups.append(_MatrixGroup(*views))
                start = end
        self.matrix_weights, self.weight_decay = self.weights[:start], weight_decay
        self.step_count, self.next_axes_update = 0, 1

    def step(self, learning_rate: float) -> None:
        """Clip the gradient's norm, update the weights and zero the gradient. A non-finite gradient is skipped."""
        gradient, norm = self.gradient, float(self.gradient.norm())
        if norm < torch.inf:
            self.step_count += 1
            gradient *= _MAX_GRADIENT_NORM / max(norm, _MAX_GRADIENT_NORM)
            if update_axes := self.step_count == self.next_axes_update:
                self.next_axes_update += min(100, 10 + self.step_count // 4)
            for group in self.groups:
                if update_axes or self.step_count % 3 == 0:
                    group.update_bases(update_axes)
                group.rotate(group.gradient)
            self.momentum.lerp_(gradient, max(0.07, 1 / self.step_count))
            self.second_moment.lerp_(gradient.square(), max(0.01, 1 / self.step_count))
            # The second moment is not rotated when the axes change, so the update is clamped to Adam's usual range.
            torch.div(self.momentum, self.second_moment.sqrt().add_(1e-8), out=gradient).clamp_(-3, 3)
            for group in self.groups:
                group.rotate(group.gradient, inverse=True)
            self.matrix_weights *= max(0.0, 1 - learning_rate * self.weight_decay)
            self.weights.sub_(gradient, alpha=learning_rate)
        gradient.zero_()

    def release_parameters(self) -> None:
        """Give each parameter its own storage again, and drop its gradient."""
        for parameter in self.parameters:
            parameter.data, parameter.grad = parameter.data.clone(), None
