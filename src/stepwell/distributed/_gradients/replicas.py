"""Keeps the ranks' copies of a session's models alike, however they are wrapped."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stepwell._compat.dtensor import is_distributed, local_tensor
from stepwell._compat.modules import non_persistent_buffers, own_buffers
from stepwell.distributed._gradients.broadcast import as_bytes, check_alike, take_chiefs
from stepwell.distributed._gradients.buckets import Averager
from stepwell.distributed._gradients.ddp import Replicated
from stepwell.distributed._gradients.fsdp import Sharded, check_not_replaced, is_unit
from stepwell.distributed._gradients.gpus import check_own_gpus
from stepwell.distributed._gradients.rows import sparse_tables
from stepwell.distributed._health import failure_detection
from stepwell.errors import StepwellError
from stepwell.optim._interface import set_replicas


class Replicas:
    """All ranks make one, and call its methods alike."""

    def __init__(self, models: Mapping[str, Module], optimizers: Mapping[str, Optimizer]) -> None:
        self._models, self._optimizers = models, optimizers
        modules = list(dict.fromkeys(layer for each in models.values() for layer in each.modules()))
        self._sharded = Sharded(list(filter(is_unit, modules)))
        for name, optimizer in optimizers.items():
            check_not_replaced(_parameters(optimizer), name)
        tensors = self._weights() | self._buffers()
        if lazy := [name for name, tensor in tensors.items() if is_lazy(tensor)]:
            raise StepwellError(
                f"{lazy[0]} has no shape yet, so the ranks cannot agree on it. Run the model on "
                "one batch before entering the session."
            )
        check_own_gpus(self._weights().values())
        check_alike(tensors)
        self._tables = sparse_tables(modules)
        with failure_detection.waiting_for("the other ranks to enter the session"):
            self._wrappers = [
                Replicated(module, self._tables)
                for module in modules
                if isinstance(module, DistributedDataParallel)
            ]
        # A pass made for another model's optimizer leaves DDP waiting for gradients. It would then
        # average the next step's first batch, which a resumed run would not.
        self._overlapping = [
            wrapper
            for wrapper in self._wrappers
            if not any(wrapper.params.isdisjoint(_parameters(each)) for each in optimizers.values())
        ]
        self._shares: dict[Optimizer, _Share] = {}
        self.are_wrapped = bool(self._overlapping) or any(map(is_unit, modules))

    def align(self) -> None:
        """Take the chief's weights and buffers; of a shard, those of its first replica."""
        tensors = self._weights() | self._buffers()
        check_alike(tensors)
        take_chiefs(tensor for tensor in tensors.values() if _is_whole(tensor))
        for tensor in filter(is_distributed, tensors.values()):
            for axis, placement in enumerate(tensor.placements):  # type: ignore[attr-defined]
                if placement.is_replicate():
                    take_chiefs([local_tensor(tensor)], tensor.device_mesh.get_group(axis))  # type: ignore[attr-defined]

    def set_syncing(self, sync: bool) -> None:
        """Say, before its forward pass, whether a batch ends a step that accumulates."""
        for wrapper in self._wrappers:
            wrapper.set_syncing(sync and wrapper in self._overlapping)
        self._sharded.set_syncing(sync)

    def leaves(self, params: Iterable[Tensor]) -> list[Tensor]:
        """What `backward(inputs=...)` must be given for these parameters to get gradients."""
        return self._sharded.leaves(params)

    def held_gradients(self, params: Iterable[Tensor]) -> list[Tensor]:
        """The gradients of these parameters that a wrapper keeps out of `.grad` for now."""
        return self._sharded.held_gradients(params)

    def average(self, optimizer: Optimizer) -> None:
        """Average those of the optimizer's gradients that no wrapper has."""
        share = self._shares.get(optimizer)
        if share is None or share.identities != list(map(id, _parameters(optimizer))):
            share = self._shares[optimizer] = _Share(optimizer, self._wrappers, self._tables)
            set_replicas(optimizer, torch.distributed.group.WORLD)
        averager = share.averager()
        if averager is not None or self._sharded.may_hold_gradients:
            with failure_detection.waiting_for("the other ranks' gradients"):
                self._sharded.flush()
                if averager is not None:
                    averager()

    def discard(self) -> None:
        """Forget what the wrappers hold of a step that is given up."""
        with failure_detection.waiting_for("the other ranks to give up the step"):
            for wrapper in self._wrappers:
                wrapper.discard()
            self._sharded.discard()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give each rank the chief's whole model, for any number of forward passes of its own."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._own_buffers_afterwards())
            self.share_buffers()
            for wrapper in self._wrappers:
                stack.enter_context(wrapper.alone())
            with failure_detection.waiting_for("the other ranks' shards"):
                stack.enter_context(self._sharded.alone())
            yield

    def share_buffers(self) -> None:
        """Take the chief's buffers."""
        if buffers := self._buffers():
            check_alike(buffers)
            take_chiefs(filter(_is_whole, buffers.values()))

    def close(self) -> None:
        """Leave the wrappers fit to train without a session. This waits for no other rank."""
        for wrapper in self._wrappers:
            wrapper.close()
        self._sharded.set_syncing(True)
        for optimizer in self._shares:
            set_replicas(optimizer, None)
        self._shares.clear()

    @contextlib.contextmanager
    def _own_buffers_afterwards(self) -> Iterator[None]:
        kept = [
            (module, name, buffer, buffer.detach().clone())
            for _, module, name, buffer in self._persistent_buffers()
            if _is_whole(buffer)
        ]
        try:
            yield
        finally:
            with torch.no_grad():
                for module, name, buffer, copy in kept:
                    own_buffers(module)[name] = buffer  # a layer may have assigned another
                    if buffer.shape != copy.shape or not as_bytes(buffer).equal(as_bytes(copy)):
                        buffer.resize_as_(copy).copy_(copy)

    def _weights(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {}
        for prefix, model in self._models.items():
            for name, param in model.named_parameters(prefix):
                names.setdefault(param, name)
        for name, optimizer in self._optimizers.items():
            for index, loose in enumerate(_parameters(optimizer)):
                names.setdefault(loose, f"parameter {index} of the optimizer {name!r}")
        return {name: param for param, name in names.items()}

    def _buffers(self) -> dict[str, Tensor]:
        return {f"{path}.{name}": buffer for path, _, name, buffer in self._persistent_buffers()}

    def _persistent_buffers(self) -> Iterator[tuple[str, Module, str, Tensor]]:
        # The others are caches as a rule, whose size may follow a rank's own batches.
        for prefix, model in self._models.items():
            for path, module in model.named_modules(prefix=prefix):
                for name, buffer in own_buffers(module).items():
                    if buffer is not None and name not in non_persistent_buffers(module):
                        yield path, module, name, buffer


class _Share:
    """One optimizer's parameters, and who averages them."""

    def __init__(
        self, optimizer: Optimizer, wrappers: list[Replicated], tables: set[Tensor]
    ) -> None:
        self._optimizer, self._tables = optimizer, tables
        self._params = list(_parameters(optimizer))
        self.identities = list(map(id, self._params))
        self._wrappers = [each for each in wrappers if not each.params.isdisjoint(self._params)]
        self._averagers: dict[tuple[Replicated, ...], Averager | None] = {}

    def averager(self) -> Averager | None:
        """The averager of the gradients that no wrapper has reduced in this step, if any."""
        done = tuple([each for each in self._wrappers if each.has_averaged(self._optimizer)])
        if done not in self._averagers:
            covered = {param for wrapper in done for param in wrapper.params}
            left = [p for p in self._params if p not in covered and not is_distributed(p)]
            self._averagers[done] = Averager(left, self._tables) if left else None
        return self._averagers[done]


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable([group["params"] for group in optimizer.param_groups])


def _is_whole(tensor: Tensor) -> bool:
    return not is_distributed(tensor) and tensor.layout == torch.strided and not tensor.is_meta
