"""Activations, with TensorFlow's choice of gradient at their corners."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.graph._ops.table import op

_LEAK = 0.20000000298023224  # 0.2, as an attribute holds it
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@op("Relu6")
def relu6(x: Tensor) -> Tensor:
    return F.relu6(x)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = _LEAK) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("Elu")
def elu(x: Tensor) -> Tensor:
    return F.elu(x)


@op("Selu")
def selu(x: Tensor) -> Tensor:
    """SELU, whose slope at zero is TensorFlow's, from the right."""
    return torch.where(x == 0, _SELU_SCALE * x, F.selu(x))


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40.0 if x.dtype == torch.float64 else 20.0)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@op("Tanh")
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


@op("Softmax")
def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


@op("LogSoftmax")
def log_softmax(x: Tensor) -> Tensor:
    return torch.log_softmax(x, -1)


# A loss may itself hold a gradient, as a GAN's gradient penalty does.


@op("ReluGrad")
def relu_grad(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient * (x > 0)


@op("Relu6Grad")
def relu6_grad(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient * ((x > 0) & (x < 6))


@op("LeakyReluGrad")
def leaky_relu_grad(gradient: Tensor, x: Tensor, *, alpha: float = _LEAK) -> Tensor:
    return torch.where(x > 0, gradient, gradient * alpha)


@op("EluGrad")
def elu_grad(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * torch.where(y < 0, y + 1, 1)


@op("SeluGrad")
def selu_grad(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * torch.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)


@op("SigmoidGrad")
def sigmoid_grad(y: Tensor, gradient: Tensor) -> Tensor:
    return gradient * y * (1 - y)


@op("TanhGrad")
def tanh_grad(y: Tensor, gradient: Tensor) -> Tensor:
    return gradient * (1 - y * y)


@op("SoftplusGrad")
def softplus_grad(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient * x.sigmoid()


@op("SoftsignGrad")
def softsign_grad(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient / (1 + x.abs()).square()
