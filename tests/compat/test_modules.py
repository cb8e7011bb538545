"""Needs a module's `_parameters`, `_buffers`, `_modules`, `_non_persistent_buffers_set`, `_apply`,
`_forward_hooks` and `_compiled_call_impl`; a state dict's `_metadata`; the wrappers' child."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stepwell._compat import modules


def compiled(module):
    return torch.compile(module, backend="eager")


def test_the_tables_are_the_live_ones():
    layer = nn.Linear(2, 2, bias=False)
    layer.register_buffer("kept", torch.ones(1))
    layer.register_buffer("passing", torch.ones(1), persistent=False)
    assert modules.own_parameters(layer) == {"weight": layer.weight, "bias": None}
    assert modules.non_persistent_buffers(layer) == {"passing"}
    modules.own_buffers(layer)["kept"] = other = torch.zeros(1)
    assert layer.kept is other
    assert modules.own_children(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_the_layers_versions_reach_their_loaders():
    norm = nn.BatchNorm1d(2)
    state = collections.OrderedDict(norm.state_dict())
    del state["num_batches_tracked"]
    assert modules.layer_versions(state) is None
    norm.load_state_dict(state)  # taken for the first version, which had no such key
    modules.set_layer_versions(state, modules.layer_versions(norm.state_dict()))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(state)


def test_extra_state_is_known_by_its_key():
    class Noted(nn.Linear):
        def get_extra_state(self):
            return "note"

    state = nn.Sequential(Noted(1, 1)).state_dict()
    assert [value for key, value in state.items() if modules.is_extra_state(key)] == ["note"]


def test_conversion_keeps_the_parameters():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    modules.convert_tensors(layer, torch.Tensor.double)
    assert layer.weight is weight
    assert weight.dtype == torch.float64


def test_a_forward_hook_is_found():
    layer = nn.Identity()
    with layer.register_forward_hook(print):
        assert modules.has_forward_hook(layer, print)
    assert not modules.has_forward_hook(layer, print)


def test_a_detached_copy_calls_neither_hooks_nor_compiled_code():
    calls, layer = [], nn.Identity()
    layer.register_forward_hook(lambda *_: calls.append("hook"))
    layer.compile(backend=lambda *_: calls.append("compiler"))
    double = object.__new__(nn.Identity)
    vars(double).update(vars(layer))
    modules.detach_tables(double)
    double.register_buffer("own", torch.ones(1))
    assert double(torch.ones(1)) == 1
    assert (calls, list(layer.buffers())) == ([], [])


@pytest.mark.usefixtures("lone_group")
@pytest.mark.parametrize(
    "wrap",
    [nn.parallel.DistributedDataParallel, nn.DataParallel, compiled, checkpoint_wrapper],
)
def test_wrappers_are_taken_off_for_a_block(wrap):
    layer = nn.Linear(2, 2)
    model = nn.Sequential(wrap(layer))
    before = copy.copy(modules.own_children(model))
    with modules.unwrapped(wrap(model)) as bare:
        assert bare is model
        assert bare[0] is layer
    assert modules.own_children(model) == before


def test_a_module_can_convert_its_own_tensors():
    class Own(modules.SelfConverting):
        def _convert_tensors(self, function):
            self.held = function(torch.ones(1))

    assert nn.Sequential(Own()).double()[0].held.dtype == torch.float64


def test_the_norms_with_running_statistics_have_one_base():
    for kind in (nn.BatchNorm1d, nn.LazyBatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm3d):
        assert issubclass(kind, modules.RunningNorm)


def test_a_compiled_models_keys_lose_the_wrappers_name():
    keys = nn.Sequential(compiled(nn.Linear(1, 1))).state_dict()
    assert list(map(modules.without_wrapper_names, keys)) == ["0.weight", "0.bias"]
