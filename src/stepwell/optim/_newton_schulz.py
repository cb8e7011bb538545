"""Muon's orthogonalisation: a polynomial iteration that takes every singular value towards 1."""

from __future__ import annotations

import torch
from torch import Tensor, baddbmm, bmm

Coefficients = tuple[float, float, float]

# How many steps may follow from one Gram matrix. Each magnifies the rounding errors of its small
# eigenvalues twelvefold, and beyond these counts the result is clearly worse than torch's.
_STEPS_PER_GRAM = {torch.bfloat16: 2, torch.float32: 5}
_SHORTEST_FOR_GRAM = 96  # on smaller matrices, its further calls cost more than its products save
_LARGEST_PAIRED = 1 << 19


def orthogonalised(
    matrices: Tensor, coefficients: Coefficients, steps: float, eps: float
) -> Tensor:
    """Each of a stack of matrices after `steps` of X <- (a + b XX' + c (XX')^2) X, from X/|X|."""
    if _would_be_split(matrices):
        return orthogonalised(matrices.repeat(2, 1, 1), coefficients, steps, eps)[:1]
    x = matrices.contiguous()
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    short, long = sorted(x.shape[1:])
    at_once = _STEPS_PER_GRAM[x.dtype] if short >= _SHORTEST_FOR_GRAM and long >= 2 * short else 1
    spare = torch.empty_like(x)  # the two take turns, since fresh memory costs page faults
    for done in range(0, int(steps), at_once):
        x, spare = _iterated(x, coefficients, min(at_once, int(steps) - done), out=spare), x
    return x


def _iterated(x: Tensor, coefficients: Coefficients, steps: int, out: Tensor) -> Tensor:
    """Several steps, whose factors are multiplied together before the long side is touched.

    A step's factor P is a polynomial in the Gram matrix G, so the next Gram matrix is P G P.
    """
    a, b, c = coefficients
    is_tall = x.size(1) > x.size(2)
    gram = bmm(x.mT, x) if is_tall else bmm(x, x.mT)  # `@` would copy a lone matrix's transpose
    # Factors are kept without their term a, beside which the others would lose digits.
    factor = baddbmm(gram, gram, gram, beta=b, alpha=c)
    if steps == 1:
        left, right = (x, factor) if is_tall else (factor, x)
        return baddbmm(x, left, right, beta=a, out=out)
    product = factor.clone()
    product.diagonal(dim1=1, dim2=2).add_(a)
    for _ in range(steps - 1):
        half = baddbmm(gram, gram, factor, beta=a)
        gram = baddbmm(half, factor, half, beta=a)
        factor = baddbmm(gram, gram, gram, beta=b, alpha=c)
        product = baddbmm(product, factor, product, beta=a)
    return bmm(x, product.mT, out=out) if is_tall else bmm(product, x, out=out)


def _would_be_split(matrices: Tensor) -> bool:
    """Whether threads would share the sums of a lone matrix that may also come in a stack.

    In a stack, one thread takes each, so its bits would depend on whether it has company.
    """
    is_lone = len(matrices) == 1 and matrices.numel() <= _LARGEST_PAIRED
    is_threaded = matrices.is_cpu and torch.get_num_threads() > 1
    return is_lone and is_threaded and matrices.dtype == torch.float32
