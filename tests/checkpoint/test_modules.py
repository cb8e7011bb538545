import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stepwell as sw
from stepwell.checkpoint._modules import load_module, mismatches, module_state, parameter_keys
from stepwell.errors import CheckpointError
from tests.checkpoint.runs import described, load, round_trip, save
from tests.helpers import assert_same_bits


class Net(nn.Module):
    """Its children have the names that wrappers give theirs."""

    def __init__(self, wrap=lambda module: module):
        super().__init__()
        self.module = wrap(nn.Sequential(wrap(nn.Linear(2, 2)), nn.BatchNorm1d(2)))
        self._orig_mod = nn.Linear(2, 1)
        self.register_module("absent", None)
        self.note = {"drawn": torch.rand(1).item()}

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.fixture
def one_rank():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "DataParallel": nn.DataParallel,
    "compile": compiled,
    "checkpoint": checkpoint_wrapper,
    "stacked": lambda module: compiled(nn.DataParallel(checkpoint_wrapper(module))),
}


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_wrappers_leave_no_trace_at_any_depth(tmp_path, wrap):
    wrapped, bare, other = wrap(Net(wrap)), Net(), Net()
    structure = list(wrapped.modules())
    load_module(bare, round_trip(tmp_path, module_state(wrapped)))
    assert described(bare.state_dict()) == described(module_state(wrapped))
    load_module(wrapped, other.state_dict())
    assert described(module_state(wrapped)) == described(other.state_dict())
    keys = parameter_keys(wrapped)
    assert [keys[p] for p in wrapped.parameters()] == [name for name, _ in bare.named_parameters()]
    assert list(wrapped.modules()) == structure


def test_a_wrapper_with_state_of_its_own_keeps_it():
    wrapper = nn.DataParallel(nn.Linear(1, 1, bias=False))
    wrapper.scale = nn.Parameter(torch.ones(1))
    assert list(module_state(wrapper)) == ["scale", "module.weight"]


def test_a_layer_is_told_the_version_that_was_saved(tmp_path):
    class Versioned(nn.Module):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.seen = metadata["version"]

    model = nn.Sequential(nn.DataParallel(Versioned()))
    saved = round_trip(tmp_path, module_state(model))
    Versioned._version = 2
    load_module(model, saved)
    assert model[0].module.seen == 1


def test_every_mismatch_is_named_and_nothing_changes():
    model = Net()
    before = described(model.state_dict())
    saved = Net().state_dict()
    saved["extra"] = saved.pop("module.0.bias")
    saved["module.0.weight"] = torch.ones(3, 2)
    saved["_orig_mod.bias"] = torch.ones(1).double()
    assert mismatches(model, saved) == [
        "module.0.bias is not in the checkpoint",
        "extra is in the checkpoint, but not in the model",
        "module.0.weight has shape [3, 2] in the checkpoint, but [2, 2] in the model",
        "_orig_mod.bias is float64 in the checkpoint, which the model's float32 cannot hold",
    ]
    with pytest.raises(CheckpointError, match=r"(?s)0\.bias.*extra.*0\.weight.*float64"):
        load_module(model, saved)
    assert described(model.state_dict()) == before


@pytest.mark.parametrize(
    ("fits", "pairs"),
    [
        (True, "bfloat16>float32 half>double int32>long uint8>half bool>int8 float>cfloat"),
        (False, "float>bfloat16 bfloat16>half half>bfloat16 long>float int8>uint8 half>long"),
        (False, "cfloat>double uint8>bool"),
    ],
)
def test_a_dtype_fits_if_nothing_is_lost(fits, pairs):
    for pair in pairs.split():
        saved, own = (torch.ones(1, dtype=getattr(torch, name)) for name in pair.split(">"))
        model = nn.Module()
        model.register_buffer("x", own)
        assert (mismatches(model, {"x": saved}) == []) == fits, pair


def test_lazy_layers(tmp_path):
    def lazy():
        return nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())

    trained, fresh = lazy(), lazy()
    unmade = round_trip(tmp_path / "unmade", module_state(trained))
    load_module(fresh, unmade)
    trained(torch.randn(4, 3))
    assert "0.weight was saved before its lazy layer had made it" in mismatches(trained, unmade)
    keys = parameter_keys(fresh)
    load_module(fresh, round_trip(tmp_path / "made", module_state(trained)))
    assert described(dict(fresh.state_dict())) == described(dict(trained.state_dict()))
    assert keys[fresh[0].weight] == "0.weight"


def test_an_observer_takes_its_shape_from_the_checkpoint():
    trained, fresh = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    trained(torch.randn(3, 4))
    load_module(fresh, module_state(trained))
    assert torch.equal(fresh.min_val, trained.min_val)


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))


@pytest.mark.filterwarnings("ignore:(?s).*deprecated")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.orthogonal(nn.Linear(2, 2)),
        lambda: torch.jit.trace(nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2)),
        quantized,
    ],
)
def test_layers_that_save_and_load_in_their_own_way(tmp_path, build):
    trained, fresh, x = build().eval(), build().eval(), torch.randn(3, 2)
    load_module(fresh, round_trip(tmp_path, module_state(trained)))
    assert torch.equal(fresh(x), trained(x))


def test_a_model_on_the_meta_device_is_refused():
    (found,) = mismatches(nn.PReLU(device="meta"), nn.PReLU().state_dict())
    assert "meta device" in found


@pytest.mark.parametrize("how", ["warm start", "two models", "resume"])
def test_differing_tensors_for_a_tied_one_give_a_warning(tmp_path, how):
    def build(*, tied):
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
        if tied:
            model[1].weight = model[0].weight
        return model

    def load_into(model, folder):
        if how == "resume":
            load_module(model, load(folder).state["models"]["model"])
        else:
            sw.init_from_checkpoint(
                folder, model if how == "warm start" else {"0": model[0], "1": model[1]}
            )

    equal = build(tied=False)
    equal[1].weight.data = equal[0].weight.data.fill_diagonal_(torch.nan).clone()
    for name, model in dict(tied=build(tied=True), equal=equal, untied=build(tied=False)).items():
        save(tmp_path / name, 1, state={"models": {"model": model.state_dict()}})
    load_into(build(tied=True), tmp_path / "tied")
    load_into(build(tied=True), tmp_path / "equal")
    with pytest.warns(UserWarning, match=r"1\.weight overwrites 0\.weight.*assignment_map"):
        load_into(build(tied=True), tmp_path / "untied")


class Bank(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size, self.gain = size, nn.Parameter(torch.rand(2))
        self.keys = nn.Parameter(torch.rand(size))
        self.register_buffer("ages", torch.rand(size))

    def resize(self, state, prefix):
        self.size = len(state[f"{prefix}keys"])
        self.keys.data, self.ages = torch.zeros(self.size), torch.zeros(self.size)


def with_bank(size, loader):
    """A model whose `loader` gives its bank the size of the one that is loaded."""

    class OwnLoader(Bank):
        def _load_from_state_dict(self, state, prefix, *rest):
            self.resize(state, prefix)
            super()._load_from_state_dict(state, prefix, *rest)

    class Parent(nn.Sequential):
        def load_state_dict(self, state, **options):
            self[0].resize(state, "0.")
            return super().load_state_dict(state, **options)

    def replace(model, state, *_):
        model[0] = Bank(len(state["0.keys"]))

    bank = (OwnLoader if loader == "the layer's method" else Bank)(size)
    model = (Parent if loader == "load_state_dict" else nn.Sequential)(bank)
    hooks = {
        "a parent's hook": lambda model, state, *_: model[0].resize(state, "0."),
        "a hook that does not resize": lambda *_: None,
        "a hook that makes new parameters": replace,
    }
    if loader in hooks:
        model.register_load_state_dict_pre_hook(hooks[loader])
    return model


@pytest.mark.parametrize("loader", ["the layer's method", "a parent's hook", "load_state_dict"])
def test_a_module_may_resize_its_tensors_as_it_loads(tmp_path, loader):
    def train(size, steps, folder):
        torch.manual_seed(0)
        optimizer = sw.optim.Adam((model := with_bank(size, loader)).parameters(), lr=0.1)
        options = dict(model=model, optimizer=optimizer, max_steps=steps, progress=False)
        with sw.Session(folder, **options) as session:
            while not session.should_stop():
                session.run(lambda: session.minimize(model[0].keys.square() @ model[0].ages))
        return model.state_dict()

    train(5, 2, tmp_path)
    assert_same_bits(train(3, 4, tmp_path), whole := train(5, 4, None))
    sw.init_from_checkpoint(tmp_path, model := with_bank(3, loader))
    assert_same_bits(model.state_dict(), whole)


@pytest.mark.parametrize(
    ("loader", "misfits"),
    [
        ("the layer's method", ["0.gain"]),
        ("a hook that makes new parameters", ["0.gain", "0.keys"]),
        ("a hook that does not resize", ["0.gain", "0.keys", "0.ages"]),
        (None, ["0.gain", "0.keys", "0.ages"]),
    ],
)
def test_what_a_loader_does_not_resize_is_refused_and_nothing_changes(loader, misfits):
    model, saved = with_bank(3, loader), with_bank(5, None).state_dict() | {"0.gain": torch.ones(7)}
    live, before = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    assert [line.split()[0] for line in mismatches(model, saved)] == misfits
    assert all(value is live[key] for key, value in model.state_dict(keep_vars=True).items())
    assert_same_bits(model.state_dict(), before)
    assert model[0].size == 3


def test_an_observer_of_quantization_takes_its_channels():
    from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver

    def build():
        kind = MovingAveragePerChannelMinMaxObserver
        return FakeQuantize(kind, 0, 255, qscheme=torch.per_channel_affine)

    (trained := build())(torch.randn(3, 4))
    load_module(fresh := build(), trained.state_dict())
    assert_same_bits(fresh.state_dict(), trained.state_dict())
