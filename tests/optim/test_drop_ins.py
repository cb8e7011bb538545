"""Code that was written for torch's optimizers cannot tell ours from them."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import stepwell as sw
from stepwell.optim._interface import state_of
from tests.distributed import ranks
from tests.helpers import assert_same_bits
from tests.optim.cases import CASES, all_parameters, outcome, plain_parameters, train

NAMES = ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop", "SparseAdam"]
NAMES += ["Adafactor", "Muon"]


@pytest.mark.parametrize("name", NAMES)
def test_each_is_an_instance_of_just_the_classes_that_torchs_is(name):
    ours, torchs = (getattr(module, name)([torch.ones(2, 2)]) for module in (sw.optim, torch.optim))
    kinds = [getattr(torch.optim, each) for each in NAMES]
    assert [isinstance(ours, kind) for kind in kinds] == [
        isinstance(torchs, kind) for kind in kinds
    ]


def test_what_a_wrapper_keeps_in_the_state_survives_loading():
    first, second = train(sw.optim.Adam(params := plain_parameters()), 1), sw.optim.Adam(params)
    own = {"scalar": torch.tensor(7.0), "basis": torch.ones(2, 9), "ids": torch.ones(5, 7).long()}
    first.state[params[0]].update(own, note="text")
    first.state["wrapper"] = {"k": [torch.tensor(3)]}
    second.load_state_dict(first.state_dict())
    train(second, 1)
    assert_same_bits({key: second.state[params[0]][key] for key in own}, own)
    assert second.state[params[0]]["note"] == "text"
    assert second.state["wrapper"] == {"k": [torch.tensor(3)]}


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_shared_counter_stays_shared(shape):
    optimizer = sw.optim.Adam(params := plain_parameters())
    optimizer.state[params[0]]["step"] = counter = torch.zeros(shape).share_memory_()
    assert_same_bits(
        outcome(train(optimizer, 2))[0], outcome(train(sw.optim.Adam(plain_parameters()), 2))[0]
    )
    assert counter.item() == 2


def test_a_shared_slot_that_must_be_replaced_gets_a_warning():
    optimizer = sw.optim.Adam(params := plain_parameters())
    optimizer.state[params[0]]["exp_avg"] = torch.zeros(5, 7).double().share_memory_()
    with pytest.warns(UserWarning, match="'exp_avg' of parameter 0 .* shared memory"):
        train(optimizer, 1)


@pytest.mark.parametrize("case", {case.name: case for case in CASES}.values(), ids=str)
@pytest.mark.parametrize(
    "mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"]
)
def test_a_step_without_values_makes_the_state_that_a_real_one_would(case, mode):
    def sizes():
        params = [torch.ones(4, 3), torch.ones(3), torch.ones(2)]
        for param in params[:2]:
            param.grad = torch.ones_like(param)
        optimizer = case.ours(params, clip_norm=1.0, ema_decay=0.9)
        optimizer.step()
        optimizer.step()
        tables = [*optimizer.state.values(), *state_of(optimizer).extras.values()]
        return [{key: (t.shape, t.dtype) for key, t in table.items()} for table in tables]

    with mode():
        found = sizes()
    assert found == sizes()


@pytest.mark.parametrize("forget", [lambda s: s.update(momentum_buffer=None), dict.clear])
def test_a_forgotten_momentum_starts_undamped(forget):
    def run(module):
        optimizer = train(module.SGD(plain_parameters(), 0.1, momentum=0.9, dampening=0.5), 2)
        forget(optimizer.state[all_parameters(optimizer)[0]])
        return outcome(train(optimizer, [2, 3]))[0]

    assert_close(run(sw.optim), run(torch.optim))


def test_a_state_dict_from_a_captured_optimizer_loads():
    saved = train(torch.optim.Adam(params := plain_parameters()), 2).state_dict()
    saved["param_groups"][0].update(capturable=True, differentiable=True)
    ours = sw.optim.Adam(params)
    ours.load_state_dict(saved)
    assert_close(outcome(train(ours, [2])), outcome(train(torch.optim.Adam(plain_parameters()), 3)))


def test_a_group_may_have_a_seed_of_its_own_unless_it_could_be_taken_for_ours():
    groups = [{"params": plain_parameters(), "seed": 5}]
    assert train(sw.optim.AdamW(groups), 1).param_groups[0]["seed"] == 5
    with pytest.raises(ValueError, match="seed=5 applies to the whole optimizer"):
        sw.optim.AdamW(groups, gradient_noise=0.1)


def named(order):
    params = dict(
        zip("abc", torch.randn(3, 4, generator=torch.Generator().manual_seed(0)), strict=True)
    )
    return [(name, params[name[-1]]) for name in order]


@pytest.mark.parametrize("order", ["cab", ["module.b", "module.a", "module.c"]])
def test_state_is_matched_by_name_where_the_order_differs(order):
    saved = train(sw.optim.Adam(named("abc"), ema_decay=0.5), 2).state_dict()
    optimizer = sw.optim.Adam(named(order), ema_decay=0.5)
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["param_names"] == list(order)
    found, numbers = optimizer.state_dict(), ["abc".index(name[-1]) for name in order]
    for table in (lambda each: each["state"], lambda each: each["stepwell"]["averages"]):
        assert_same_bits([table(found)[n] for n in range(3)], [table(saved)[n] for n in numbers])


def test_a_name_that_moved_to_another_group_is_refused():
    def make(*orders):
        return sw.optim.Adam([{"params": named(order)} for order in orders])

    with pytest.raises(ValueError, match="'b' was saved in group 0, but is now in group 1"):
        make("ac", "b").load_state_dict(train(make("ab", "c"), 1).state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", dict(clip_norm=1.0)),
        ("Muon", {}),
        ("AdamW", dict(lr=lambda step: 1 / (1 + step), ema_decay=0.5)),
    ],
)
def test_a_distributed_checkpoint_of_torchs_optimizer_loads(name, options, tmp_path):
    old, model = nn.Linear(3, 2, bias=False), nn.Linear(3, 2, bias=False)
    torchs = train(getattr(torch.optim, name)(old.parameters()), 3)
    dcp.save(dict(zip("mo", get_state_dict(old, torchs), strict=True)), checkpoint_id=tmp_path)
    ours = getattr(sw.optim, name)(model.parameters(), **options)
    state = dict(zip("mo", get_state_dict(model, ours), strict=True))
    lacks_ours = "ema_decay" in options
    dcp.load(
        state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=lacks_ours)
    )
    set_state_dict(model, ours, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same_bits(outcome(ours), outcome(torchs))
    if lacks_ours:
        assert ours.param_groups[0]["lr"] == 1 / 4
        with ours.averaged():
            assert_same_bits(model.weight, old.weight)


SCHEDULE = sw.schedules.exponential_decay(0.1, 1, 0.5)
UNDER_ZERO = [
    ("SGD", dict(lr=SCHEDULE, clip_value=0.5)),
    ("Adam", dict(lr=0.1, convention="tensorflow", update_clip_norm=0.1)),
    ("AdamW", dict(lr=SCHEDULE, ema_decay=0.5, ema_warmup=True)),
]


def under_zero():
    warnings.filterwarnings("ignore", "`torch.jit")  # which this import uses
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

    for count in (3, 1):  # with one parameter, a rank has none
        for name, settings in UNDER_ZERO:
            kind, params = getattr(sw.optim, name), plain_parameters()[:count]
            first = train(Zero(params, kind, **settings), 3)
            first.consolidate_state_dict()
            saved = [first.state_dict() if first.rank == 0 else None]
            torch.distributed.broadcast_object_list(saved)
            resumed = Zero(params, kind, **settings)
            resumed.load_state_dict(copy.deepcopy(saved[0]))
            plain = train(kind(plain_parameters()[:count], **settings), 5)
            assert_same_bits(all_parameters(train(resumed, [3, 4])), all_parameters(plain))
            if "ema_decay" in settings:
                resumed.load_state_dict(saved[0])  # and back again, without a step
                plain = train(kind(plain_parameters()[:count], **settings), 3)
                with resumed.optim.averaged(), plain.averaged():
                    for param, twin in zip(params, all_parameters(plain), strict=True):
                        if param in resumed.optim.state:
                            assert_same_bits(param, twin)
    for make in [
        lambda: Zero(plain_parameters(), functools.partial(sw.optim.SGD, clip_norm=1.0), lr=1.0),
        lambda: Zero(plain_parameters(), sw.optim.SGD, lr=1.0, skip_nonfinite=True),
    ]:
        with pytest.raises(sw.errors.StepwellError, match="needs the norm of all gradients"):
            make()
    return True


def test_options_and_resuming_under_zero(tmp_path):
    assert ranks.results(2, under_zero, scratch=tmp_path) == [True, True]
