"""Decides which server holds what, and cuts an optimizer and its gradients up accordingly."""

from __future__ import annotations

import collections
import copy
import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from stepwell._arguments import integer
from stepwell._compat.sparse import uncoalesced_indices, uncoalesced_values
from stepwell.distributed._servers.shard import Gradient, Part, Rows
from stepwell.optim import FusedOptimizer
from stepwell.optim._interface import (
    STEP,
    forget_plan,
    members_of,
    parameters_in,
    state_of,
    steps_in_backward,
    updates_rows_apart,
)

Placement: TypeAlias = str | Callable[[str, Tensor], int]
Table: TypeAlias = nn.Embedding | nn.EmbeddingBag
STRATEGIES = ("by_size", "round_robin")
SHADOWED = (
    "average_buffers",
    "averaged",
    "last_update",
    "reset_state",
    "set_mask",
)  # while connected


class Piece(NamedTuple):
    """The rows `first`, `first + stride`, ... of a parameter. Dealing rows spreads the hot ones."""

    server: int
    first: int = 0
    stride: int = 1

    def of(self, tensor: Tensor) -> Tensor:
        whole = self.stride == 1 or not tensor.dim()  # a counter is the same in every piece
        return tensor if whole else tensor[self.first :: self.stride]


def tables_in(model: nn.Module | None) -> dict[Tensor, Table]:
    """The sparse embeddings whose weights nothing else uses, so that looked-up rows are enough."""
    modules = [] if model is None else list(model.modules())
    uses = collections.Counter(id(p) for each in modules for p in each.parameters(recurse=False))
    tables = {
        each.weight: each
        for each in modules
        if isinstance(each, Table) and each.sparse and uses[id(each.weight)] == 1
    }
    for each in modules:
        if isinstance(each, Table) and each.max_norm is not None:
            raise ValueError(
                f"{each!r} rescales its weights as it reads them, which the servers would never "
                "see. Do without max_norm."
            )
    return tables


def _check_options(optimizer: FusedOptimizer) -> None:
    options = state_of(optimizer).options
    if options.state_dtype is torch.int8 or options.master_bits or steps_in_backward(optimizer):
        raise ValueError(
            "Parameter servers cannot work with state_dtype=torch.int8, master_bits or "
            "step_in_backward(). To save memory on them, use state_dtype=torch.bfloat16 and "
            "stochastic_rounding=True."
        )


class Layout:
    """Parameters go by their index in the optimizer."""

    def __init__(
        self,
        optimizer: FusedOptimizer,
        model: nn.Module,
        tables: Mapping[Tensor, Table],
        servers: int,
        placement: Placement,
    ) -> None:
        _check_options(optimizer)
        self._optimizer, self._model, self._servers = optimizer, model, servers
        self.params = parameters_in(optimizer.param_groups)
        known: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        self.names = names = [
            known.get(member.param, member.label) for member in members_of(optimizer.param_groups)
        ]
        self.tables = {i: tables[p] for i, p in enumerate(self.params) if p in tables}
        # Which rows were ever fetched. This exposes a table that is read without being called.
        self.fetched = {
            index: torch.zeros(len(self.params[index]), dtype=torch.bool, device="cpu")
            for index in self.tables
        }
        split = [
            index
            for index in self.tables
            if isinstance(placement, str)
            and len(self.params[index]) >= servers
            and updates_rows_apart(optimizer, index)
        ]
        pieces = {index: [Piece(s, s, servers) for s in range(servers)] for index in split}
        whole = [index for index in range(len(self.params)) if index not in pieces]
        if placement == "by_size":
            whole.sort(key=lambda index: -self.params[index].nbytes)
        loads = [0] * servers
        for turn, index in enumerate(whole):
            if callable(placement):
                server = _checked(placement(names[index], self.params[index]), servers)
            else:
                server = loads.index(min(loads)) if placement == "by_size" else turn % servers
            loads[server] += self.params[index].nbytes
            pieces[index] = [Piece(server)]
        self.pieces = [pieces[index] for index in range(len(self.params))]

    def description(self) -> list[str]:
        """What all workers must agree on."""
        trained = [
            f"{name} of {param.dtype} and shape {tuple(param.shape)} on ps "
            + ", ".join(str(piece.server) for piece in pieces)
            for name, param, pieces in zip(self.names, self.params, self.pieces, strict=True)
        ]
        return trained + [f"{n} of shape {tuple(t.shape)}" for n, t in self.untrained().items()]

    def untrained(self) -> dict[str, Tensor]:
        """Frozen weights and buffers, which the workers take from the chief once."""
        trained = set(self.params)
        return {
            name: value.detach()
            for name, value in self._model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and value not in trained
        }

    def held_by(self, server: int) -> dict[int, Piece]:
        return {i: p for i, pieces in enumerate(self.pieces) for p in pieces if p.server == server}

    def blueprint(self) -> bytes:
        """The optimizer without its tensors, and without the options that need all gradients."""
        bare, indices = copy.copy(self._optimizer), iter(range(len(self.params)))
        for name in (*SHADOWED, "_replica"):
            vars(bare).pop(name, None)
        bare.param_groups = [
            {**group, "params": [next(indices) for _ in group["params"]]}
            for group in bare.param_groups
        ]
        state = state_of(bare)
        bare.state, state.extras = collections.defaultdict(dict), {}
        state.options = dataclasses.replace(state.options, clip_norm=None, skip_nonfinite=False)
        try:
            return pickle.dumps(bare)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"The servers need a copy of the optimizer, but it cannot be pickled: {error}. In "
                "the place of a lambda, use stepwell.schedules or a module's own function."
            ) from None

    def parts_for(self, server: int) -> dict[int, Part]:
        def cut(piece: Piece, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return piece.of(value.detach()).to("cpu", copy=piece.stride > 1)

        optimizer, parts = self._optimizer, {}
        for index, piece in self.held_by(server).items():
            param = self.params[index]
            state, extras = (
                {key: cut(piece, value) for key, value in home.get(param, {}).items()}
                for home in (optimizer.state, state_of(optimizer).extras)
            )
            before = sum(each.of(param).numel() for each in self.pieces[index][: piece.first])
            parts[index] = Part(cut(piece, param), state, extras, before)
        return parts

    @torch.inference_mode(False)
    def take(self, exports: Sequence[Mapping[int, Part]]) -> None:
        """Put each server's parts into this worker's parameters and optimizer."""
        optimizer = self._optimizer
        for index, (param, pieces) in enumerate(zip(self.params, self.pieces, strict=True)):
            parts = [exports[piece.server][index] for piece in pieces]
            for piece, part in zip(pieces, parts, strict=True):
                piece.of(param.data).copy_(part.weight)
            for home, entries in [
                (optimizer.state, [part.state for part in parts]),
                (state_of(optimizer).extras, [part.extras for part in parts]),
            ]:
                home.pop(param, None)
                if entries[0]:
                    home[param] = {
                        key: _joined(param, pieces, [each[key] for each in entries], key)
                        for key in entries[0]
                    }
        forget_plan(optimizer)

    def deal(self, gradients: Sequence[Tensor | None]) -> list[dict[int, Gradient]]:
        """Each server's share. A table's is there even without rows, so that its step counts."""
        shares: list[dict[int, Gradient]] = [{} for _ in range(self._servers)]
        for index, (gradient, pieces) in enumerate(zip(gradients, self.pieces, strict=True)):
            if gradient is None:
                continue
            if gradient.shape != self.params[index].shape:
                raise ValueError(
                    f"{self.names[index]} has shape {tuple(self.params[index].shape)}, but its "
                    f"gradient has shape {tuple(gradient.shape)}"
                )
            gradient = gradient.detach()
            if gradient.layout == torch.strided:
                if index in self.tables:
                    raise ValueError(
                        f"{self.names[index]} has a dense gradient, but a worker has only the rows "
                        "that it looks up. To use the whole table, make it with sparse=False."
                    )
                shares[pieces[0].server][index] = gradient.resolve_conj().cpu().contiguous()
                continue
            wide = torch.promote_types(gradient.dtype, torch.float32)
            gradient = gradient.to_sparse_coo().to(wide).coalesce().cpu()
            indices, values = uncoalesced_indices(gradient), uncoalesced_values(gradient)
            if index in self.tables and not self.fetched[index][indices[0]].all():
                raise ValueError(
                    f"{self.names[index]} has a gradient for rows that were never fetched. Look "
                    "rows up by calling the embedding module, not through its weight."
                )
            for piece in pieces:
                own = indices[0] % piece.stride == piece.first
                shares[piece.server][index] = Rows(indices[:, own] // piece.stride, values[own])
        return shares


def _joined(param: Tensor, pieces: Sequence[Piece], values: Sequence[Any], key: str) -> Any:
    if not isinstance(values[0], Tensor) or key == STEP:
        return values[0]
    if len(pieces) == 1:
        return values[0].to(param.device)
    whole = param.new_empty((len(param), *values[0].shape[1:]), dtype=values[0].dtype)
    for piece, value in zip(pieces, values, strict=True):
        piece.of(whole).copy_(value)
    return whole


def _checked(server: object, servers: int) -> int:
    if (task := integer("The server that the placement chose", server)) >= servers:
        raise ValueError(f"The placement chose server {task}, but there are only {servers}")
    return task
