"""`state_dtype` and `stochastic_rounding`. tests/kernels has the rounding itself."""

import contextlib
import copy
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import stepwell as sw
from stepwell.distributed._servers.layout import Layout
from stepwell.distributed._servers.shard import Shard, Update
from tests.helpers import assert_same_bits, reference_backend
from tests.optim.cases import (
    ALL_OPTIONS,
    CASES,
    RECIPE,
    all_parameters,
    awkward_parameters,
    everything,
    give_gradients,
    outcome,
    plain_parameters,
    train,
)

NARROW = dict(state_dtype=torch.bfloat16)
BOTH = dict(NARROW, stochastic_rounding=True)
HALVES = [torch.bfloat16, torch.float16]
# The last row of each optimizer, which has the most slots.
every_optimizer = pytest.mark.parametrize("case", {c.name: c for c in CASES}.values(), ids=str)


def slots(optimizer):
    return [v for state in optimizer.state.values() for key, v in state.items() if key != "step"]


def repeat(optimizer, gradient, steps):
    (param,) = all_parameters(optimizer)
    param.grad = torch.full_like(param, gradient)
    for _ in range(steps):
        optimizer.step()
    return optimizer


def sparse_step(optimizer, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in all_parameters(optimizer):
        values = torch.randn(len(rows), *param.shape[1:], generator=generator).to(param.dtype)
        param.grad = torch.sparse_coo_tensor([rows], values, param.shape, check_invariants=True)
    optimizer.step()


@every_optimizer
def test_every_optimizer_stays_near_its_float32_state(case):
    narrow, wide = (train(case.ours(plain_parameters(), **each), 10) for each in (NARROW, {}))
    for param, twin in zip(all_parameters(narrow), all_parameters(wide), strict=True):
        for key in narrow.state[param].keys() - {"step"}:  # small slots stay as they are
            slot, full = narrow.state[param][key], wide.state[twin][key]
            assert slot.dtype == (torch.bfloat16 if full.shape == param.shape else torch.float32)
    start, ours, theirs = (
        nn.utils.parameters_to_vector(params).detach()
        for params in (plain_parameters(), all_parameters(narrow), all_parameters(wide))
    )
    # Ftrl's weights are their slots, scaled: the error is relative to them, not to their change.
    if case.name == "Lion":  # whose steps are signs: equal, or opposite where rounding decides
        assert (ours != theirs).float().mean() < 0.05
        return
    assert (ours - theirs).norm() <= 0.02 * (theirs - start * (case.name != "Ftrl")).norm()


@every_optimizer
def test_sparse_rows_round_as_they_do_in_a_dense_step(case):
    by_rows, dense = (case.ours(plain_parameters(torch.bfloat16), **BOTH) for _ in range(2))
    for optimizer in (by_rows, dense):
        del optimizer.param_groups[0]["params"][1:]
    for step in range(3):
        sparse_step(by_rows, [3, 0, 4, 2, 1], step)
        all_parameters(dense)[0].grad = all_parameters(by_rows)[0].grad.to_dense()
        dense.step()
    assert_same_bits(outcome(by_rows), outcome(dense))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_same_bits_in_the_reference_and_at_any_thread_count(dtype):
    def run(threads, backend=contextlib.nullcontext):
        torch.set_num_threads(threads)
        # No square root, which torch does not always round correctly.
        settings = dict(lr=0.01, momentum=0.9, weight_decay=0.1, ema_decay=0.9, **BOTH)
        dense = sw.optim.SGD(awkward_parameters(dtype), **settings)
        by_rows = sw.optim.SGD([torch.ones(9, 3, 7, dtype=dtype)], **settings)
        with backend():
            for step in range(3):
                train(dense, [step], gaps=True)
                sparse_step(by_rows, [7, step, 7, 4], step)
        return everything(dense), everything(by_rows)

    generator, first = torch.get_rng_state(), run(1)
    assert_same_bits(run(2), first)
    assert_same_bits(run(1, reference_backend), first)
    assert_same_bits(torch.get_rng_state(), generator)


@pytest.mark.parametrize("format", ["stepwell", "tensorflow"])
def test_fifty_and_fifty_steps_equal_a_hundred(format, tmp_path):
    def run(folder, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 3).bfloat16())
        optimizer = sw.optim.AdamW(model.parameters(), seed=3, **BOTH, **RECIPE)
        hooks = [sw.hooks.Checkpointer(every_steps=50, format=format)]
        parts = dict(model=model, optimizer=optimizer, data=range(100), progress=False)
        with sw.Session(tmp_path / folder, max_steps=steps, hooks=hooks, **parts) as session:
            for batch in session:
                train(optimizer, [batch])
        return everything(optimizer)

    run("stopped", 50)
    assert_same_bits(run("stopped", 100), run("whole", 100))


def test_a_skipped_step_uses_no_bits():
    skipping, plain = (sw.optim.AdamW(plain_parameters(), **BOTH, **RECIPE) for _ in range(2))
    all_parameters(train(skipping, 2))[0].grad[0] = torch.nan
    skipping.step()
    assert_same_bits(outcome(train(skipping, [2, 3])), outcome(train(plain, 4)))


def test_the_second_moment_decays_where_rounding_to_nearest_would_stall():
    param = torch.zeros(4096)
    optimizer = repeat(sw.optim.Adam([param], **NARROW), 1.0, 1)
    square = optimizer.state[param]["exp_avg_sq"].fill_(1)
    assert ((square.float() * 0.999).bfloat16() == square).all()
    repeat(optimizer, 0.0, 1000)
    assert square.double().mean() == pytest.approx(0.999**1000, rel=0.005)


@pytest.mark.parametrize(("dtype", "start"), [*((h, 1.0) for h in HALVES), (torch.float16, 2**-15)])
def test_tiny_updates_add_up(dtype, start):
    rate = start * torch.finfo(dtype).eps / 16
    nearest, random = (torch.full((4096,), start, dtype=dtype) for _ in range(2))
    repeat(sw.optim.SGD([nearest], rate), 1.0, 400)
    repeat(sw.optim.SGD([random], rate, stochastic_rounding=True), 1.0, 400)
    assert (nearest == start).all()
    assert start - random.double().mean() == pytest.approx(400 * rate, rel=0.02)


def test_centred_rmsprop_survives_a_steady_gradient():
    # Its variance is a difference of two slots, which rounding alone can make negative.
    for convention in ("torch", "tensorflow"):
        param = torch.zeros(256)
        optimizer = sw.optim.RMSprop([param], 1e-3, centered=True, convention=convention, **NARROW)
        repeat(optimizer, 0.3, 600)
        assert ((param < 0) & (param > -600 * 1e-3 * 10)).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_masks_averages_and_last_updates(dtype):
    start = torch.cat([torch.linspace(-2, 2, 500), torch.linspace(-1e-5, 1e-5, 500)]).to(dtype)
    param, mask = start.clone(), torch.arange(1000) % 2
    optimizer = sw.optim.SGD([param], 2**-14, 0.5, ema_decay=0.0, track_updates=True, **BOTH)
    optimizer.set_mask(param, mask)
    own = repeat(optimizer, 1.0, 50).state_dict()["stepwell"]
    assert_same_bits(param[::2], start[::2])
    assert (param[1::2] < start[1::2]).float().mean() > 0.5
    # The average follows the weights as they were stored. The update is that before rounding.
    assert_close(own["averages"][0], param.float(), rtol=1e-6, atol=1e-10)
    assert_close(optimizer.last_update(param), -(2**-13) * mask.float(), rtol=0.01, atol=0)
    assert own["masks"][0].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_float64_and_complex_parameters_stay_wide(dtype):
    asked, plain = (train(sw.optim.Adam(plain_parameters(dtype), **o), 3) for o in (BOTH, {}))
    assert_same_bits(outcome(asked), outcome(plain))


def test_each_option_leaves_the_other_tensors_alone():
    def run(dtype, steps, **options):
        return outcome(train(sw.optim.Adam(plain_parameters(dtype), **options), steps))

    assert_same_bits(run(torch.float32, 3, stochastic_rounding=True), run(torch.float32, 3))
    assert_same_bits(run(torch.float32, 3, state_dtype=torch.float32), run(torch.float32, 3))
    half = torch.bfloat16
    assert_same_bits(run(half, 3, stochastic_rounding=True)[1], run(half, 3)[1])
    assert_same_bits(run(half, 1, **NARROW)[0], run(half, 1)[0])


@pytest.mark.parametrize("kind", [sw.optim.AdamW, torch.optim.AdamW], ids=["ours", "torchs"])
def test_state_dicts_load_across_dtypes(kind):
    narrow, wide = sw.optim.AdamW(plain_parameters(), **NARROW), kind(plain_parameters())
    narrow.load_state_dict(train(wide, 3).state_dict())
    assert_same_bits(slots(narrow), [slot.bfloat16() for slot in slots(wide)])
    wide.load_state_dict(copy.deepcopy(train(narrow, [3]).state_dict()))
    assert_same_bits(slots(wide), [slot.float() for slot in slots(narrow)])
    assert all(slot.isfinite().all() for slot in slots(train(wide, [4])))


def test_loading_keeps_our_extras_wide():
    first, second = (sw.optim.Adam(plain_parameters(), **BOTH, **ALL_OPTIONS) for _ in range(2))
    second.load_state_dict(train(first, 2).state_dict())
    assert_same_bits(everything(second)[1], everything(first)[1])


def test_shared_accumulators_stay_shared():
    optimizer = sw.optim.Adagrad(plain_parameters(), **NARROW)
    optimizer.share_memory()
    assert all(slot.is_shared() for slot in slots(train(optimizer, 1)))


def test_tensorflow_gets_slots_of_its_variables_dtype(tmp_path):
    def start():
        model = nn.Linear(3, 2)
        return model, sw.optim.Adam(model.parameters(), convention="tensorflow", **NARROW)

    (model, first), (other, second) = start(), start()
    sw.porting.save(prefix := tmp_path / "model.ckpt", model, train(first, 3))
    saved = sw.load_checkpoint(prefix)
    assert {saved[name].dtype for name in saved if "Adam" in name} == {torch.float32}
    sw.porting.load(prefix, other, second)
    assert_same_bits(outcome(train(second, [3])), outcome(train(first, [3])))


def test_servers_round_whole_parameters_as_one_process_and_split_tables_apart():
    model = nn.Sequential(nn.Embedding(64, 8, sparse=True), nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = sw.optim.Adam(model.parameters(), **NARROW)
    layout = Layout(optimizer, model, {model[0].weight: model[0]}, 2, "round_robin")
    layout.fetched[0].fill_(True)
    give_gradients(optimizer, 0)
    model[0].weight.grad = torch.full((64, 8), 0.3).to_sparse(1)
    exports = []
    for server, share in enumerate(layout.deal([param.grad for param in model.parameters()])):
        shard = Shard(layout.blueprint(), copy.deepcopy(layout.parts_for(server)), False)
        shard.stage("worker", share)
        shard.apply(Update([{}], None), ["worker"])
        exports.append(shard.export())
    optimizer.step()
    alone = outcome(optimizer)[1]
    layout.take(exports)
    table, *others = outcome(optimizer)[1]
    assert_same_bits(others, alone[1:])
    assert table["exp_avg"].dtype == torch.bfloat16
    assert not table["exp_avg"][::2].equal(table["exp_avg"][1::2])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(state_dtype=torch.float16), ValueError, "would vanish in float16"),
        (dict(state_dtype=torch.uint8), ValueError, "torch.float32 or None, got torch.uint8"),
        (dict(state_dtype="bfloat16"), TypeError, "must be torch.int8, torch.bfloat16"),
        (dict(stochastic_rounding="yes"), TypeError, "stochastic_rounding must be"),
    ],
)
def test_other_values_are_refused(options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        sw.optim.Adam(plain_parameters(), **options)
