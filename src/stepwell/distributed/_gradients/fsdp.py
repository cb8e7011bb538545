"""Shards a model with FSDP2, and steers its collectives for a session."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stepwell._compat.compiler import not_traced
from stepwell._compat.dtensor import is_distributed
from stepwell._compat.fsdp import UnitStates, stays_gathered_by_default
from stepwell._compat.modules import has_forward_hook
from stepwell.distributed._gradients.broadcast import check_alike, take_chiefs
from stepwell.distributed._gradients.gpus import check_own_gpus, has_nccl
from stepwell.distributed._gradients.rows import sparse_tables
from stepwell.distributed._launch.process_group import joined_several
from stepwell.errors import StepwellError

Unit = type[nn.Module] | nn.Module
_REPLACED = "_stepwell_replaced"


def shard(model: nn.Module, *, units: Unit | Iterable[Unit] = (), **fsdp_options: Any) -> nn.Module:
    """Split a model's weights over the ranks with FSDP2, in place. Make the optimizer afterwards.

    Args:
        model: The model. Where each rank has a GPU, the shards are put there one unit at a time, so
            leave it on the CPU.
        units: The layers, or classes of layer, whose weights are gathered together and freed after
            use, such as a transformer's block. The rest of the model is one more unit. Tied weights
            must be in the same unit.
        **fsdp_options: Passed to `fully_shard`, such as `mp_policy`, `reshard_after_forward`, or a
            2-D `mesh` to shard within machines and replicate across them. Sparse embedding tables
            and scalars, which it cannot shard, join `ignored_params`: every rank has them whole,
            and a session averages their gradients.

    Returns:
        `model`. In a single process it is left as it is.

    Example:
        >>> model = sw.distributed.shard(model, units=torch.nn.Linear)
        >>> optimizer = sw.optim.AdamW(model.parameters())
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {model!r}")
    chosen = _chosen(model, units)
    if not joined_several():
        return model
    from torch.distributed.fsdp import fully_shard

    whole = {name: p for name, p in model.named_parameters() if not is_distributed(p)}
    if fsdp_options.get("mesh") is None:
        kind = next((param.device.type for param in whole.values() if not param.is_meta), None)
        fsdp_options["mesh"] = mesh_on("cuda" if has_nccl() else kind)
    gpu = None
    if fsdp_options["mesh"].device_type == "cuda":
        gpu = torch.device("cuda", torch.cuda.current_device())
    check_own_gpus([] if gpu is None else [torch.empty(0, device=gpu)])
    check_alike(whole)
    real = [param for param in whole.values() if not param.is_meta]
    take_chiefs(real, through=gpu if has_nccl() else None)
    ignored = {param for param in whole.values() if param.ndim == 0}
    ignored.update(sparse_tables(model.modules()))  # type: ignore[arg-type]
    for param in ignored:
        if gpu is not None and not param.is_meta:  # FSDP2 moves only what it shards
            param.data = param.data.to(gpu)
    ignored.update(fsdp_options.pop("ignored_params", None) or ())
    for module in [*chosen, model]:
        fully_shard(module, ignored_params=ignored, **fsdp_options)
    _free_after_inference(model)
    for param in set(whole.values()).difference(model.parameters()):
        setattr(param, _REPLACED, True)
    return model


def mesh_on(device_type: str | None) -> Any:
    """A mesh of all ranks. Without a type, it is on the accelerator if there is one."""
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if device_type is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device_type = "cpu" if accelerator is None else accelerator.type
    if has_nccl():
        return init_device_mesh(device_type, (dist.get_world_size(),))
    # That would make an NCCL group wherever it saw CUDA, even for ranks that share a GPU.
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def _chosen(model: nn.Module, units: Unit | Iterable[Unit]) -> list[nn.Module]:
    """The layers that `units` names, inner ones first."""
    units = units.values() if isinstance(units, nn.ModuleDict) else units
    several = isinstance(units, Iterable) and not isinstance(units, str | nn.Sequential)
    layers = list(model.modules())
    chosen: set[nn.Module] = set()
    for unit in units if several else [units]:  # type: ignore[union-attr]
        if isinstance(unit, type) and issubclass(unit, nn.Module):
            found, name = [layer for layer in layers if isinstance(layer, unit)], unit.__name__
        elif isinstance(unit, nn.Module):
            found, name = [layer for layer in layers if layer is unit], type(unit).__name__
        else:
            raise TypeError(f"units must be layers or classes of layer, got {unit!r}")
        if not found:
            raise ValueError(f"units names a {name}, but the model has no such layer")
        chosen.update(found)
    _check_ties(model, chosen)
    return [layer for layer in reversed(layers[1:]) if layer in chosen]


def _check_ties(model: nn.Module, chosen: set[nn.Module]) -> None:
    owners: dict[Tensor, tuple[nn.Module, str]] = {}

    def visit(module: nn.Module, prefix: str, unit: nn.Module) -> None:
        unit = module if module in chosen else unit
        for name, param in module.named_parameters(prefix, recurse=False):
            owner, first = owners.setdefault(param, (unit, name))
            if owner is not unit:
                raise ValueError(
                    f"{first} and {name} are one parameter, so they cannot be in different units"
                )
        for name, child in module.named_children():
            visit(child, f"{prefix}.{name}".removeprefix("."), unit)

    visit(model, "", model)


def check_not_replaced(params: Iterable[Tensor], optimizer: str) -> None:
    if any(hasattr(param, _REPLACED) for param in params):
        raise StepwellError(
            f"The optimizer {optimizer!r} holds parameters that shard() has since replaced, so it "
            "would train nothing. Make it after calling shard()."
        )


def is_unit(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # which is slow to load
    if fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel):
        raise StepwellError(
            "FullyShardedDataParallel is not supported. Use stepwell.distributed.shard(), or "
            "torch's fully_shard()."
        )
    # torch.compile's wrapper passes on attributes, but is not itself a unit.
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def _free_after_inference(root: nn.Module) -> None:
    if not has_forward_hook(root, _free):
        root.register_forward_hook(_free)


@not_traced
def _free(root: Any, *_: object) -> None:
    """Free the root, which would stay gathered until a backward pass even if its shards change."""
    if not torch.is_grad_enabled() and stays_gathered_by_default(root):
        root.reshard()


class Sharded:
    """All FSDP2 units of a session's models, outer ones first."""

    def __init__(self, units: list[Any]) -> None:
        self._units = units
        self._states = UnitStates(units)
        self._syncing, self.may_hold_gradients = True, False
        inner = {layer for unit in units for layer in unit.modules() if layer is not unit}
        for unit in units:
            unit.reshard()
            if unit not in inner:
                _free_after_inference(unit)

    def set_syncing(self, sync: bool) -> None:
        if self._units and sync != self._syncing:
            self._syncing = sync
            self.may_hold_gradients |= not sync
            for unit in self._units:
                unit.set_requires_gradient_sync(sync, recurse=False)

    def flush(self) -> None:
        """Reduce what is still held back, because a model had no part in the step's last batch."""
        if not self.may_hold_gradients:
            return
        self.may_hold_gradients = False
        self.set_syncing(True)
        self._states.reduce_held_gradients()

    def leaves(self, params: Iterable[Tensor]) -> list[Tensor]:
        """What stands for each parameter in the autograd graph: for a shard, the gathered whole."""
        gathered = self._states.gathered_parameters()
        return [gathered.get(param, param) for param in params]

    def held_gradients(self, params: Iterable[Tensor]) -> list[Tensor]:
        """These shards' gradients that wait, whole, for the step's last batch."""
        held = self._states.held_gradients()
        return [gradient for param in params for gradient in held.get(param, ())]

    def discard(self) -> None:
        self._states.drop_held_gradients()
        self._states.free()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Hold all weights whole, so that forward passes need no other rank."""
        self._states.free()
        with torch.inference_mode(False), torch.no_grad():
            for unit in self._units:
                unit.unshard()
        try:
            with self._states.never_freed():
                yield
        finally:
            self._states.free()
