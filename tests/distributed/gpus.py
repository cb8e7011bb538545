"""A stand-in for CUDA and NCCL, which records what goes where and refuses what NCCL refuses.

Tensors stay on the CPU and travel by gloo. A table says on which GPU each pretends to be.
"""

import contextlib
import types
import weakref
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WHERE = {getattr(torch.Tensor, name).__get__: name for name in ("device", "is_cuda", "is_cpu")}


class NcclError(Exception):
    pass


class Sent(NamedTuple):
    op: str
    gpu: int | None  # None for what went by gloo
    nbytes: int


class Machine:
    """What one rank sees of a machine with `count` GPUs."""

    def __init__(self, count):
        self.count, self.current = count, 0
        self.backend = None  # as it was asked for
        self.sent, self.meshes = [], []
        self.touched = set()  # the GPUs on which this rank has made a tensor
        self._gpus = weakref.WeakKeyDictionary()

    def gpu_of(self, tensor):
        return None if (key := _memory(tensor)) is None else self._gpus.get(key)

    def place(self, tensor, gpu):
        if (key := _memory(tensor)) is not None:
            self._gpus[key] = gpu
            self.touched |= {gpu} - {None}
        return tensor

    def index(self, device):
        """The GPU that a device names, or None."""
        device = torch.device(device)
        if device.type != "cuda":
            return None
        return self.current if device.index is None else device.index

    def send(self, op, tensors, group):
        gpu = self.gpu_of(tensors[0])
        self.sent.append(Sent(op, gpu, 0 if tensors[0].is_sparse else tensors[0].nbytes))
        if "nccl" not in self.backend or group.group_name != dist.group.WORLD.group_name:
            return
        if gpu is None and "gloo" not in self.backend:
            raise NcclError(f"{op} of a CPU tensor")
        if any(each.is_sparse for each in tensors):
            raise NcclError(f"{op} of a sparse tensor")
        if gpu is not None:
            store, rank = dist.distributed_c10d._get_default_store(), str(dist.get_rank())
            if store.compare_set(f"owner of GPU {gpu}", "", rank).decode() != rank:
                raise NcclError("Duplicate GPU detected")


def _memory(tensor):
    if not isinstance(tensor, torch.Tensor):
        return None
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = getattr(tensor, "_local_tensor", tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


class _Placing(TorchFunctionMode):
    """Answers where a tensor is, and carries out requests for a GPU."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, func, _, args=(), kwargs=None):
        machine, kwargs = self.machine, dict(kwargs or {})
        if func in _WHERE and (gpu := machine.gpu_of(args[0])) is not None:
            return dict(device=torch.device("cuda", gpu), is_cuda=True, is_cpu=False)[_WHERE[func]]
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            func, args = torch.Tensor.to, (args[0], func.__name__)
        if func is torch.Tensor.to:
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if device is not None and (gpu := machine.index(device)) != machine.gpu_of(args[0]):
                return machine.place(args[0].to("cpu", dtype, copy=True), gpu)
            return args[0].to(dtype or args[0].dtype, copy=kwargs.get("copy", False))
        if kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            if (gpu := machine.index(kwargs["device"])) is not None:
                kwargs["device"] = "cpu"
            return machine.place(func(*args, **kwargs), gpu)
        return func(*args, **kwargs)


class _Following(TorchDispatchMode):
    """Puts results where their inputs are, and sees each collective call, DDP's own included."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        machine = self.machine
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if func.namespace == "c10d":
            group = next(each for each in args if isinstance(each, torch.ScriptObject))
            machine.send(func.__name__.partition(".")[0], tensors, dist.ProcessGroup.unbox(group))
            return func(*args, **kwargs or {})
        gpu = next((g for g in map(machine.gpu_of, tensors) if g is not None), None)
        result = func(*args, **kwargs or {})
        if gpu is not None and not func._schema.is_mutable:
            for each in tree_leaves(result):
                machine.place(each, gpu)
        return result


@contextlib.contextmanager
def machine_with(count):
    """In this block, `init_process_group` and `torch.cuda` act as if there were GPUs."""
    machine, make_group, make_mesh = (
        Machine(count),
        dist.init_process_group,
        device_mesh.init_device_mesh,
    )

    def init_process_group(backend, **options):
        machine.backend = backend
        make_group("gloo", **options)

    def init_device_mesh(kind, shape):
        """FSDP2 needs CUDA's streams, so it gets a mesh on the CPU that says otherwise once."""
        machine.meshes.append(kind)
        with mock.patch.object(torch.cuda, "is_available", bool):
            return types.SimpleNamespace(device_type=kind, real=make_mesh("cpu", shape))

    configs = {"gloo": "cpu:gloo,cuda:gloo", "nccl": "cuda:nccl"}
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            device_count=lambda: count,
            current_device=lambda: machine.current,
            set_device=lambda index: setattr(machine, "current", index),
            get_device_properties=lambda device: types.SimpleNamespace(
                uuid=f"GPU-{device if isinstance(device, int) else machine.index(device)}"
            ),
            is_current_stream_capturing=bool,
            _lazy_init=bool,
        ),
        mock.patch.multiple(
            dist,
            init_process_group=init_process_group,
            is_nccl_available=lambda: True,
            is_backend_available=lambda name: True,
            get_backend_config=lambda group=None: configs.get(machine.backend, machine.backend),
        ),
        mock.patch.object(
            dist.distributed_c10d,
            "_get_object_coll_device",
            side_effect=lambda: "cuda" if machine.backend == "nccl" else "cpu",
        ),
        mock.patch.object(device_mesh, "init_device_mesh", init_device_mesh),
        _Placing(machine),
        _Following(machine),
    ):
        yield machine
