"""8-bit state and `master_bits` under FSDP2."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.distributed.tensor import DTensor, distribute_tensor

import stepwell as sw
from stepwell.errors import StepwellError
from stepwell.optim._interface import slots_of
from stepwell.session._state import RunState
from tests.distributed import ranks
from tests.distributed.sharded_runs import assert_same, opened, sharded, whole
from tests.optim.lean import BOTH, small_ones_too


class Run:
    """Its shards are uneven or empty, and its rows end in short blocks."""

    def __init__(self, shard, options=BOTH, dtype=torch.bfloat16):
        torch.manual_seed(0)
        layers = nn.Linear(70, 9, bias=False), nn.Linear(9, 1, bias=False), nn.Conv1d(5, 7, 3)
        self.model = shard(nn.Sequential(*layers).to(dtype))
        groups = [{"params": [each.weight for each in layers[:2]]}]
        groups += [{"params": layers[2].parameters(), "use_muon": False}]
        self.optimizer = sw.optim.Muon(groups, 0.1, ns_dtype=torch.float32, **options)
        self.state = RunState({"model": self.model}, {"optimizer": self.optimizer}, {}, [])

    def step(self, seed):
        torch.manual_seed(seed)
        for param in self.model.parameters():
            grad = torch.randn(param.shape).bfloat16()
            if isinstance(param, DTensor):
                grad = distribute_tensor(grad, param.device_mesh, param.placements)
            param.grad = grad
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def everything(self):
        return whole({"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()})

    def numbers(self):
        params = self.model.parameters()
        return whole({n: slots_of(self.optimizer, param) for n, param in enumerate(params)})

    def master_weights(self):
        return whole(dict(enumerate(map(self.optimizer.master_weight, self.model.parameters()))))

    def restored(self, folder):
        with opened(folder) as store:
            saved = store.load_newest()
            saved.state["session"].pop("environment")
            self.state.restore(saved.state, saved.path)
        return self


def save(folder):
    with small_ones_too():
        run = Run(sharded).step(0).step(1)
        with opened(folder) as store:
            store.save(2, run.state.capture({}), {})
        with pytest.raises(StepwellError, match="single process only"):
            run.optimizer.step_in_backward()
        other = Run(sharded)
        other.model.load_state_dict(run.model.state_dict())
        assert_same(
            *(outline(dcp.get_optimizer_state_dict(r.model, r.optimizer)) for r in (other, run))
        )
        saved = dcp.get_optimizer_state_dict(run.model, run.optimizer)
        dcp.set_optimizer_state_dict(other.model, other.optimizer, saved)
        assert_same(other.everything(), run.everything())
        return run.everything()


def outline(saved):
    return {name: {k: v.dtype for k, v in slots.items()} for name, slots in saved["state"].items()}


def resume(folder):
    with small_ones_too():
        wide = Run(sharded, dict(master_bits=32)).restored(folder)
        full = Run(sharded, {}, torch.float32).restored(folder)
        assert_same(*(run.master_weights() for run in (full, wide)))
        return Run(sharded).restored(folder).step(2).everything(), wide.numbers()


def test_shards_have_one_processs_bits_and_open_at_another_number_of_ranks(tmp_path):
    saved = ranks.results(2, save, tmp_path / "run", scratch=tmp_path)[0]
    resumed, widened = ranks.results(3, resume, tmp_path / "run", scratch=tmp_path)[0]
    with small_ones_too():
        alone = Run(lambda model: model).step(0).step(1)
        assert "momentum_buffer:codes" in saved["optimizer"]["state"][0]
        assert_same(saved, alone.everything())
        assert_same(Run(lambda model: model).restored(tmp_path / "run").everything(), saved)
        assert_same(widened, alone.numbers())
        assert_same(resumed, alone.step(2).everything())
