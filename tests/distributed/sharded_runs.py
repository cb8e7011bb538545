"""Small sharded models, and the state that a session would save of them."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import stepwell as sw
from stepwell.checkpoint._store import Store
from stepwell.distributed._control_group import control_group
from stepwell.distributed._saving.writers import RankWriters
from stepwell.session._state import RunState


def network(seed=0):
    """Its shards are uneven, those of its last layer are empty, and two layers are tied."""
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 1)]
    layers[2].weight = layers[0].weight
    model = nn.Sequential(*layers)
    model.register_buffer("marks", torch.rand(3))
    return model


def sharded(model, mesh_shape=None):
    shape = mesh_shape or (dist.get_world_size(),)
    names = ("replicas", "shards")[-len(shape) :]
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


class Run:
    """One model with an optimizer of ours and one of torch's, and a generator for each rank."""

    def __init__(self, model):
        self.model = model
        first, *rest = model.parameters()
        self.optimizers = {
            "ours": sw.optim.Adam([first, *rest[2:]], lr=0.1, ema_decay=0.5, track_updates=True),
            "torch": torch.optim.NAdam(rest[:2], lr=0.1),
        }
        self.generator = torch.Generator().manual_seed(
            (dist.is_initialized() and dist.get_rank()) or 0
        )
        self.state = RunState({"model": model}, self.optimizers, {"noise": self.generator}, [])

    def mask(self):
        first = next(self.model.parameters())
        self.optimizers["ours"].set_mask(first, first.detach() > 0)

    def step(self):
        self.model(torch.rand(4, 5, generator=self.generator)).square().mean().backward()
        for optimizer in self.optimizers.values():
            optimizer.step()
            optimizer.zero_grad()

    def common(self):
        tree = self.state.capture({})
        return whole({part: tree[part] for part in ("models", "optimizers")})

    def save(self, folder, step):
        with opened(folder) as store:
            store.save(step, self.state.capture({}), {"loss": 0.5})
            return store.wait()[1]

    def restore(self, folder):
        with opened(folder) as store:
            saved = store.load_newest()
            saved.state["session"].pop("environment")  # the tests' processes differ in threads
            self.state.restore(saved.state, saved.path)
            return saved


@contextlib.contextmanager
def opened(folder, **retention):
    several = dist.is_initialized() and dist.get_world_size() > 1
    store = Store(folder, writers=RankWriters(control_group()) if several else None, **retention)
    store.open()
    with contextlib.closing(store):
        yield store


def train(folder, steps=6):
    """The step that a sharded session began at, and its state at the end."""
    model = sharded(network())
    optimizer = sw.optim.AdamW(model.parameters(), lr=0.1, clip_norm=0.1, ema_decay=0.5)
    torch.manual_seed(dist.get_rank())
    options = dict(model=model, optimizer=optimizer, data=list(torch.rand(4, 3, 5)))
    with sw.Session(folder, **options, max_steps=steps, save_steps=2, progress=False) as session:
        first = session.step
        for batch in session:
            session.minimize(model(batch + torch.rand(5)).square().mean())
    return first, whole({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
