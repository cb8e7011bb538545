"""Takes each kind of tensor apart into dense ones, and puts it together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, is_lazy

from stepwell._compat.dtensor import is_distributed, local_tensor
from stepwell._compat.sparse import coo_tensor, uncoalesced_indices, uncoalesced_values
from stepwell._compat.stored_tensors import quantized_per_channel, quantized_per_tensor
from stepwell.checkpoint import _shards

Where: TypeAlias = tuple[Any, ...]  # the keys that lead from a tree's root to a value
Reference: TypeAlias = dict[str, Any]  # JSON that says where a dense tensor is stored
Keep: TypeAlias = Callable[[Tensor | NDArray[Any], Where], Reference]
Fetch: TypeAlias = Callable[[Reference], Tensor]

DENSE = {"tensor", "sharded"}
TAGS = {*DENSE, "sparse", "quantized", "uninitialized"}
_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_COMPRESSED_PARTS = {
    "sparse_csr": (*_ROWS, "values"),
    "sparse_bsr": (*_ROWS, "values"),
    "sparse_csc": (*_COLUMNS, "values"),
    "sparse_bsc": (*_COLUMNS, "values"),
}


@dataclasses.dataclass(frozen=True)
class WithShards:
    """A `Keep` that also has a place for a tensor that is split over ranks."""

    whole: Keep
    split: Keep

    def __call__(self, source: Tensor | NDArray[Any], where: Where) -> Reference:
        return (self.split if _shards.is_split(source) else self.whole)(source, where)


def discard(source: Tensor | NDArray[Any], where: Where) -> Reference:
    return {}


def name_of(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def why_unencodable(tensor: Tensor, keep: Keep) -> str | None:
    if _shards.is_split(tensor) and not isinstance(keep, WithShards):
        return "it is split over ranks, which only a Session saves; use full_tensor()"
    problem = _shards.why_unsavable(tensor) if is_distributed(tensor) else None
    return problem or why_unsavable(local_tensor(tensor))


def why_unsavable(tensor: Tensor) -> str | None:
    if is_lazy(tensor):
        return None
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"it is a {type(tensor).__name__}, which does not hold its values as a tensor does"
    if tensor.is_meta:
        return "it is on the meta device, and has no values"
    if tensor.is_nested or tensor.is_mkldnn:
        return "it is a nested or MKL-DNN tensor; use unbind() or to_dense()"
    return None


def encode(tensor: Tensor, keep: Keep, where: Where) -> dict[str, Any]:
    if is_lazy(tensor):
        return {"uninitialized": {}}
    if _shards.is_split(tensor):
        return {"sharded": keep(tensor, where)}
    tensor = local_tensor(tensor)
    if tensor.layout is torch.strided and not tensor.is_quantized:
        return {"tensor": keep(tensor, where)}
    tensor = tensor.detach()
    body: dict[str, Any] = {"shape": list(tensor.shape)}
    if not tensor.is_quantized:
        body.update(
            layout=name_of(tensor.layout), coalesced=tensor.is_sparse and tensor.is_coalesced()
        )
        if tensor.is_sparse:
            parts = {"indices": uncoalesced_indices(tensor), "values": uncoalesced_values(tensor)}
        else:
            parts = {name: getattr(tensor, name)() for name in _COMPRESSED_PARTS[body["layout"]]}
    elif tensor.qscheme() == torch.per_tensor_affine:
        body.update(scale=tensor.q_scale(), zero_point=tensor.q_zero_point())
        parts = {"values": tensor.int_repr()}
    else:
        body.update(axis=tensor.q_per_channel_axis())
        parts = {
            "values": tensor.int_repr(),
            "scales": tensor.q_per_channel_scales(),
            "zero_points": tensor.q_per_channel_zero_points(),
        }
    body["parts"] = [keep(part, (*where, name)) for name, part in parts.items()]
    return {"quantized" if tensor.is_quantized else "sparse": body}


def decode(tag: str, body: dict[str, Any], fetch: Fetch) -> Tensor:
    """A tensor that is not dense."""
    if tag == "uninitialized":
        return UninitializedBuffer()
    parts = [fetch(part) for part in body["parts"]]
    if tag == "quantized":
        if "axis" in body:
            values, scales, zeros = parts
            return quantized_per_channel(values, scales, zeros, body["axis"])
        return quantized_per_tensor(parts[0], body["scale"], body["zero_point"])
    # Unchecked, an index from a file could reach outside the tensor.
    if body["layout"] == "sparse_coo":
        indices, values = parts
        return coo_tensor(
            indices, values, body["shape"], is_coalesced=body["coalesced"], check=True
        )
    options: dict[str, Any] = dict(size=body["shape"], device="cpu", check_invariants=True)
    compressed, plain, values = parts
    layout = vars(torch)[body["layout"]]
    return torch.sparse_compressed_tensor(compressed, plain, values, layout=layout, **options)


def shape_of(node: Any) -> list[int] | None:
    """The shape of an encoded tensor. None for any other value, or if a lazy layer had none."""
    tags = node.keys() & (TAGS - {"uninitialized"}) if isinstance(node, dict) else None
    return list(node[tags.pop()]["shape"]) if tags else None


def dtype_of(node: Any) -> str:
    """The dtype of an encoded tensor that has a shape. For a quantized one, its integers'."""
    if dense := node.keys() & DENSE:
        return str(node[dense.pop()]["dtype"])
    values = node["sparse"]["parts"][-1] if "sparse" in node else node["quantized"]["parts"][0]
    return str(values["dtype"])
