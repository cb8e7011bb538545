"""Needs the names of torch's module and functions for distributed state dicts."""

import pytest
import torch
from torch.distributed.checkpoint import state_dict as torchs

from stepwell._compat import distributed_state_dict
from stepwell._compat.distributed_state_dict import is_calling


def called_from(module, function):
    scope = {"__name__": module, "is_calling": is_calling}
    exec(f"def {function}(): return is_calling()", scope)
    return scope[function]()


def test_torchs_functions_are_recognised_and_a_direct_call_is_not():
    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: seen.append(is_calling()))
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(is_calling()))
    torchs.get_optimizer_state_dict(model, optimizer)
    optimizer.state_dict()
    assert seen == [True, True, False]
    assert all(hasattr(torchs, name) for name in distributed_state_dict._ENTRY_POINTS)


def test_they_are_recognised_in_another_module_of_the_package():
    assert called_from("torch.distributed.checkpoint._moved", "get_state_dict")
    assert not called_from("torch.distributed.checkpoint.state_dict_saver", "save")
    assert not called_from("my_script", "get_state_dict")


def test_an_unknown_caller_in_a_rearranged_package_gets_a_warning(monkeypatch):
    monkeypatch.setattr(distributed_state_dict, "_MODULE", "torch.distributed.checkpoint.gone")
    with pytest.warns(RuntimeWarning, match="cannot tell what its distributed checkpoint asks"):
        assert not called_from("torch.distributed.checkpoint._moved", "renamed")
