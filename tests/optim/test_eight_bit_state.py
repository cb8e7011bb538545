"""`state_dtype=torch.int8`. tests/kernels has the encoding itself."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from tests.helpers import assert_same_bits
from tests.optim import cases
from tests.optim.cases import ALL_OPTIONS, all_parameters, every_case, everything, train
from tests.optim.lean import BOTH, EIGHT, numbers, relative_error, small_ones_too, tensors
from tests.optim.test_custom_rules import with_rule


def through_a_file(state):
    """With every tensor contiguous, as in a checkpoint."""
    state = copy.deepcopy(state)
    for slots in state["state"].values():
        slots.update({key: value.contiguous() for key, value in slots.items()})
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def bytes_of(slots):
    return sum(each.nbytes for each in slots.values())


@pytest.mark.any_device
@every_case
def test_every_rule_stays_near_float32_or_says_why_it_cannot(case):
    if case.name in ("Ftrl", "AdagradDA") or case.settings.get("centered"):
        with pytest.raises(ValueError, match=r"does not suit \w+: .*slot.*Use torch.bfloat16"):
            case.ours(tensors((64, 64)), **EIGHT)
        return
    (start,) = tensors((64, 64))
    lean, full = (train(case.ours([start.clone()], **each), 8) for each in (EIGHT, {}))
    found, expected = (all_parameters(each)[0] - start for each in (lean, full))
    assert relative_error(found, expected) < 0.06
    assert all(
        each.element_size() < 4 or each.numel() <= 64
        for each in next(iter(lean.state.values()), {}).values()
    )


def test_a_users_rule_that_forgets_the_weight_is_refused_before_any_change():
    def dual_averaging(w, g, s, h):
        s.total += g - 0.1 * w
        return -h.lr * s.total

    params = tensors((64, 64))
    optimizer = type(with_rule(dual_averaging, params))(params, {"lr": 1}, **EIGHT)
    with pytest.raises(ValueError, match="each weight from the slots alone"):
        train(optimizer, 1)
    assert_same_bits(params, tensors((64, 64)))


def test_only_large_real_tensors_with_wide_rows_are_quantised():
    params = [*tensors((64, 64), 5000, 4095, (2000, 4)), *tensors((64, 64), dtype=torch.float64)]
    optimizer = train(sw.optim.Adam(params, **EIGHT), 1)
    each = [round(bytes_of(optimizer.state[param]) / param.numel(), 2) for param in params]
    assert each == [2.06, 2.06, 8, 8, 16]
    with pytest.warns(UserWarning, match=r"shape \(524288, 2\), stay float32.*at least 8"):
        train(sw.optim.Adagrad([torch.zeros(1 << 19, 2)], **EIGHT), 1)


@pytest.mark.any_device
def test_slow_decay_is_not_lost():
    (param,) = tensors((64, 64))
    optimizer = train(sw.optim.Adam([param], **EIGHT), 20)
    before = numbers(optimizer)[0]["exp_avg_sq"]
    param.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    assert (numbers(optimizer)[0]["exp_avg_sq"] / before).mean() == pytest.approx(0.999**1000, 0.02)


def test_gradients_of_many_sizes_in_a_block_all_move_their_weights_as_in_float32():
    sizes = 10 ** torch.linspace(4, -6, 64)
    moved = []
    for options in (EIGHT, {}):
        optimizer = sw.optim.Adam([param := torch.zeros(64, 64)], lr=1, eps=1e-20, **options)
        generator = torch.Generator().manual_seed(0)
        for _ in range(100):
            before = param.clone()
            param.grad = sizes * (1 + torch.randn(64, 64, generator=generator))
            optimizer.step()
            assert (param - before).abs().max() < 6
        moved.append(param.mean(0))
    assert_close(*moved, rtol=0.15, atol=0)


@pytest.mark.any_device
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e25])
def test_a_bad_gradient_spoils_no_neighbour(bad):
    results = []
    for value in (bad, 0):
        optimizer = sw.optim.RMSprop(params := tensors((64, 64)), **EIGHT)
        cases.give_gradients(optimizer, 0)
        params[0].grad[0, 0] = value
        optimizer.step()
        results.append(numbers(train(optimizer, [1, 3]))[0]["square_avg"].flatten())
    assert not results[0][0].isfinite()
    assert_same_bits(results[0][64:], results[1][64:])
    assert_close(results[0][1:64], results[1][1:64], rtol=0.2, atol=0)


def test_a_sparse_step_leaves_other_rows_bytes_alone():
    (table,) = tensors((100, 50), dtype=torch.bfloat16)
    optimizer = train(sw.optim.SparseAdam([table], **BOTH), 1)

    def rows():
        saved = copy.deepcopy(optimizer.state_dict())
        del saved["state"][0]["step"]
        return [table.clone(), saved["stepwell"]["third_bytes"][0], *saved["state"][0].values()]

    before, touched = rows(), torch.arange(100) % 7 == 0
    table.grad = (torch.full_like(table, 30) * touched[:, None]).to_sparse(1)
    optimizer.step()
    for old, new in zip(before, rows(), strict=True):
        assert not old.equal(new)
        assert_same_bits(old[~touched], new[~touched])


@pytest.mark.parametrize("shape", [(5000,), (64, 64)])
def test_slots_updated_entry_by_entry_are_float32_also_after_a_resume(shape):
    def step(optimizer):
        (param,) = all_parameters(optimizer)
        param.grad = (tensors(shape)[0].relu()).to_sparse()
        optimizer.step()
        return optimizer

    whole = step(train(sw.optim.Adagrad(tensors(shape), **EIGHT), 1))
    resumed = sw.optim.Adagrad([all_parameters(whole)[0].clone()], **EIGHT)
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    assert next(iter(resumed.state.values()))["sum"].dtype == torch.float32
    assert_same_bits(everything(step(resumed)), everything(step(whole)))


@pytest.mark.any_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resume_has_the_same_bits_at_any_thread_count(dtype):
    def make():
        params = [each.detach() for each in cases.awkward_parameters(dtype)]
        params += tensors((300, 250), (4, 20, 3, 3), dtype=dtype)
        params[-1] = params[-1].to(memory_format=torch.channels_last)
        return sw.optim.LAMB(params, 0.01, **ALL_OPTIONS, **BOTH)

    threads = torch.get_num_threads()
    with small_ones_too():
        whole, first, second = train(make(), 4, gaps=True), train(make(), 2, gaps=True), make()
        for new, old in zip(all_parameters(second), all_parameters(first), strict=True):
            new.copy_(old)
        second.load_state_dict(through_a_file(first.state_dict()))
        try:
            torch.set_num_threads(3)
            for resumed in (second, copy.deepcopy(first)):
                assert_same_bits(everything(train(resumed, [2, 3], gaps=True)), everything(whole))
        finally:
            torch.set_num_threads(threads)


def test_state_loads_with_the_option_switched_on_or_off_and_into_torch():
    params = tensors((64, 70), 5)
    lean, full = train(sw.optim.AdamW(params, **EIGHT), 3), sw.optim.AdamW(params)
    assert lean.state_dict()["stepwell"]["version"] == 2
    full.load_state_dict(lean.state_dict())
    assert_same_bits(numbers(full), numbers(lean))
    assert full.state_dict()["stepwell"]["version"] == 1
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(lean.torch_state_dict())
    assert_same_bits(numbers(theirs), numbers(lean))

    lean.load_state_dict(train(theirs, [3]).state_dict())
    assert lean.state[params[0]].keys() == {"step"} | {
        f"{name}:{part}" for name in ("exp_avg", "exp_avg_sq") for part in ("codes", "scales")
    }
    assert_close(numbers(lean), numbers(theirs), rtol=0.07, atol=0.005)


def test_torch_never_takes_codes_for_numbers():
    theirs = torch.optim.Adam(params := tensors((64, 64)))
    theirs.load_state_dict(train(sw.optim.Adam(params, **EIGHT), 1).state_dict())
    with pytest.raises(KeyError, match="exp_avg"):
        theirs.step()


@pytest.mark.any_device
def test_slots_follow_a_parameter_to_another_layout_or_dtype():
    (param,) = tensors((8, 64, 3, 3))
    optimizer = train(sw.optim.SGD([param], 0.1, momentum=1, **EIGHT), 1)
    before = numbers(optimizer)
    for change in (dict(memory_format=torch.channels_last), dict(dtype=torch.float64)):
        param.data = param.to(**change)
        param.grad = torch.zeros_like(param)
        optimizer.step()
        assert_close(numbers(optimizer), before, rtol=0.1, atol=0.07, check_dtype=False)
    assert optimizer.state[param].keys() == {"momentum_buffer"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda slots: slots.pop("sum:scales"),
        lambda slots: slots.update({"sum:scales": slots["sum:scales"][:-1]}),
        lambda slots: slots.update({"sum:codes": slots["sum:codes"].float()}),
    ],
)
def test_codes_and_scales_that_do_not_fit_are_refused(damage):
    optimizer = train(sw.optim.Adagrad(tensors((64, 64)), **EIGHT), 1)
    saved = pickle.loads(pickle.dumps(optimizer.state_dict()))
    damage(saved["state"][0])
    with pytest.raises(ValueError, match="The saved 'sum' of parameter 0"):
        optimizer.load_state_dict(saved)
    damage(next(iter(optimizer.state.values())))
    with pytest.raises(ValueError, match="'sum' of parameter 0"):
        train(optimizer, 1)


def test_tensorflow_gets_the_numbers_and_gives_them_back(tmp_path):
    model = torch.nn.Linear(64, 64, bias=False)
    saved, loaded = (sw.optim.Adam(model.parameters(), **EIGHT) for _ in range(2))
    report = sw.porting.save(tmp_path / "model.ckpt", model, optimizer=train(saved, 2), step=2)
    sw.porting.load(report.path, model, optimizer=train(loaded, [5]))
    assert "exp_avg:codes" in loaded.state[model.weight]
    assert_close(numbers(loaded), numbers(saved), rtol=0.07, atol=0.005)
