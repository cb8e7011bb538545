"""Matrix products, diagonals and linear algebra."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from stepwell.graph._ops._checks import integers
from stepwell.graph._ops.table import op

op("MatrixDeterminant")(torch.linalg.det)
op("Cross")(torch.linalg.cross)


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return torch.mm(a.t() if transpose_a else a, b.t() if transpose_b else b)


@op("SparseMatMul")
def mostly_zero_matmul(
    a: Tensor, b: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    return matmul(a.float(), b.float(), transpose_a=transpose_a, transpose_b=transpose_b)


@op("BatchMatMul", "BatchMatMulV2")
def batch_matmul(a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    if min(a.ndim, b.ndim) < 2:
        raise ValueError(f"{list(a.shape)} and {list(b.shape)} are not both shapes of matrices")
    return (a.mH if adj_x else a) @ (b.mH if adj_y else b)


@op("BatchMatMulV3")
def batch_matmul_as(
    a: Tensor, b: Tensor, *, Tout: torch.dtype, adj_x: bool = False, adj_y: bool = False
) -> Tensor:
    return batch_matmul(a.to(Tout), b.to(Tout), adj_x=adj_x, adj_y=adj_y)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@op("Diag")
def diag(x: Tensor) -> Tensor:
    return x.reshape(-1).diag().reshape(x.shape + x.shape)


@op("DiagPart")
def diag_part(x: Tensor) -> Tensor:
    half = x.shape[: x.ndim // 2]
    if x.shape != half + half:
        raise ValueError(f"the two halves of the shape {list(x.shape)} differ")
    return x.reshape(half.numel(), half.numel()).diagonal().reshape(half)


@op("MatrixDiag")
def matrix_diag(x: Tensor) -> Tensor:
    return x.diag_embed()


@op("MatrixDiagPart")
def matrix_diag_part(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


@op("MatrixSetDiag")
def matrix_set_diag(x: Tensor, diagonal: Tensor) -> Tensor:
    return x.diagonal_scatter(diagonal, 0, -2, -1)


def _band(k: Tensor) -> tuple[range, int]:
    """The diagonals' offsets, the highest first, and how many axes hold them."""
    offsets = integers(k)
    if len(offsets) not in (1, 2) or offsets[0] > offsets[-1]:
        raise ValueError(f"k must be a diagonal, or the lowest and the highest, not {offsets}")
    return range(offsets[-1], offsets[0] - 1, -1), 1 + (offsets[0] < offsets[-1])


def _diagonals(x: Tensor, offsets: range) -> list[Tensor]:
    if any(each and not -x.shape[-2] < each < x.shape[-1] for each in (offsets[0], offsets[-1])):
        raise ValueError(f"{list(x.shape)} has no diagonals {offsets[-1]} to {offsets[0]}")
    return [x.diagonal(each, -2, -1) for each in offsets]


@op("MatrixDiagPartV2")
def band_of(x: Tensor, k: Tensor, padding: Tensor) -> Tensor:
    """A short diagonal is padded at its end."""
    offsets, axes = _band(k)
    found = _diagonals(x, offsets)
    longest = max(each.shape[-1] for each in found)
    rows = [torch.cat([d, padding.expand(*d.shape[:-1], longest - d.shape[-1])], -1) for d in found]
    return torch.stack(rows, -2) if axes == 2 else rows[0]


@op("MatrixSetDiagV2")
def set_band(x: Tensor, band: Tensor, k: Tensor) -> Tensor:
    offsets, axes = _band(k)
    lengths = [each.shape[-1] for each in _diagonals(x, offsets)]
    if band.shape != (shape := (*x.shape[:-2], *(len(offsets), max(lengths))[-axes:])):
        raise ValueError(f"the diagonals have the shape {list(band.shape)}, not {list(shape)}")
    rows = band.unbind(-2) if axes == 2 else [band]
    for offset, row, length in zip(offsets, rows, lengths, strict=True):
        x = x.diagonal_scatter(row[..., :length], offset, -2, -1)
    return x


@op("MatrixDiagV2")
def from_band(band: Tensor, k: Tensor, rows: Tensor, columns: Tensor, padding: Tensor) -> Tensor:
    """A size of -1 is the least that fits. Where both are, the matrix is square."""
    offsets, axes = _band(k)
    least = band.shape[-1] - min(offsets[0], 0), band.shape[-1] + max(offsets[-1], 0)
    given = int(rows), int(columns)
    sizes = [own if own >= 0 else each for own, each in zip(given, least, strict=True)]
    sizes = [max(least)] * 2 if max(given) < 0 else sizes
    return set_band(padding.expand(*band.shape[:-axes], *sizes).contiguous(), band, k)


def _aligned(name: str, function: Callable[..., Tensor], k_at: int) -> None:
    """The third version of an op on bands, which may put a short diagonal at either end."""

    @op(name)
    def run(*inputs: Tensor, align: str = "RIGHT_LEFT") -> Tensor:
        if align != "LEFT_LEFT" and len(_band(inputs[k_at])[0]) > 1:
            raise ValueError(f"several diagonals that are aligned {align} are not supported")
        return function(*inputs)


_aligned("MatrixDiagV3", from_band, 1)
_aligned("MatrixDiagPartV3", band_of, 1)
_aligned("MatrixSetDiagV3", set_band, 2)


@op("MatrixBandPart")
def band_part(x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """A negative count keeps that whole triangle."""
    below, above = int(lower), int(upper)
    if below > x.shape[-2] or above > x.shape[-1]:
        raise ValueError(f"the band of {below} and {above} is wider than {list(x.shape)}")
    x = x.triu(-below) if below >= 0 else x
    return x.tril(above) if above >= 0 else x


@op("MatrixInverse")
def inverse(x: Tensor, *, adjoint: bool = False) -> Tensor:
    result: Tensor = torch.linalg.inv(x.mH if adjoint else x)
    return result


@op("LogMatrixDeterminant")
def log_determinant(x: Tensor) -> tuple[Tensor, Tensor]:
    sign, logarithm = torch.linalg.slogdet(x)
    return sign, logarithm.to(x.dtype)


@op("Cholesky")
def cholesky(x: Tensor) -> Tensor:
    result: Tensor = torch.linalg.cholesky(x)
    return result


@op("MatrixSolve")
def solve(matrix: Tensor, right: Tensor, *, adjoint: bool = False) -> Tensor:
    result: Tensor = torch.linalg.solve(matrix.mH if adjoint else matrix, right)
    return result


@op("MatrixTriangularSolve")
def solve_triangular(
    matrix: Tensor, right: Tensor, *, lower: bool = True, adjoint: bool = False
) -> Tensor:
    matrix = matrix.mH if adjoint else matrix
    result: Tensor = torch.linalg.solve_triangular(matrix, right, upper=lower == adjoint)
    return result


@op("Qr")
def qr(x: Tensor, *, full_matrices: bool = False) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.qr(x, "complete" if full_matrices else "reduced"))


@op("Svd")
def svd(x: Tensor, *, compute_uv: bool = True, full_matrices: bool = False) -> tuple[Tensor, ...]:
    if not compute_uv:
        return torch.linalg.svdvals(x).to(x.dtype), x.new_empty(0), x.new_empty(0)
    u, values, vh = torch.linalg.svd(x, full_matrices)
    return values.to(x.dtype), u, vh.mH


@op("SelfAdjointEigV2")
def eigenvalues(x: Tensor, *, compute_v: bool = True) -> tuple[Tensor, Tensor]:
    # Only the lower triangle is read, so only it gets a gradient.
    values, vectors = torch.linalg.eigh(x.tril() + x.tril(-1).mH)
    return values.to(x.dtype), vectors if compute_v else x.new_empty(0)
