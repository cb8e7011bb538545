"""Sparse gradients, in every optimizer."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import stepwell as sw
from tests.device import device
from tests.helpers import assert_same_bits, reference_backend
from tests.optim.cases import ALL_OPTIONS, RECIPE, every_case, everything, outcome

pytestmark = pytest.mark.any_device


def sparse(rows, values, shape):
    indices = torch.as_tensor(rows, dtype=torch.int64).reshape(1, -1)
    indices, values = indices.to(device()), values.to(device())
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def table(*shape, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3)).to(device(), dtype)


def gradient(param, rows, seed):
    values = torch.randn(len(rows), *param.shape[1:], generator=torch.Generator().manual_seed(seed))
    return sparse(rows, values.to(param.dtype), param.shape)


def moves_all_rows(case):
    tensorflow = case.settings.get("convention") == "tensorflow"
    momentum_alone = case.settings.get("momentum") and not case.settings.get("weight_decay")
    exceptions = {"Adam": tensorflow, "SGD": momentum_alone and not tensorflow}
    return case.name == "Muon" or exceptions.get(case.name, False)


@every_case
@pytest.mark.parametrize("width", [(), (1,), (3,), (16,), (5, 7)], ids=str)
def test_sparse_equals_dense_when_every_row_is_touched(case, width):
    draw = random.Random(f"{case}{width}")
    repeats = draw.choices(range(6), k=draw.randrange(10))
    params = table(6, *width), table(6, *width)
    options = {**ALL_OPTIONS, "gradient_noise": None}
    optimizers = [case.ours([param], **options) for param in params]
    for step in range(3):
        params[0].grad = gradient(params[0], [*repeats, 5, 3, 1, 0, 2, 4], step)
        params[1].grad = params[0].grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(everything(optimizers[0]), everything(optimizers[1]), rtol=1e-9, atol=1e-11)
    assert_close(optimizers[0].grad_norm, optimizers[1].grad_norm)


@every_case
def test_which_rows_move(case):
    param = table(4, 3)
    optimizer = case.ours([param], ema_decay=0.5, track_updates=True)
    start = param.clone()
    param.grad = gradient(param, [0, 1], 0)
    optimizer.step()
    (first,), (first_slots,) = outcome(optimizer)
    param.grad = gradient(param, [1, 2, 1], 1)
    optimizer.step()
    decays = case.name == "Muon"  # as after a dense gradient
    assert (param != first).any(1).tolist() == [bool(moves_all_rows(case)), True, True, decays]
    for key, slot in optimizer.state[param].items():
        # Adafactor's rows decay together, though a weight without a gradient stays.
        if key != "step" and not moves_all_rows(case) and case.name != "Adafactor":
            assert_same_bits(slot[[0, 3]], first_slots[key][[0, 3]])
    assert_close(optimizer.last_update(param), param - first)
    average = (start + first) / 4 + param / 2
    with optimizer.averaged():
        assert_close(param, average)


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_kernel_matches_reference_at_any_thread_count(case, dtype):
    def step(optimizer, number):
        wide, narrow, dense = optimizer.param_groups[0]["params"]
        rows = torch.randint(3000, (4000,), generator=torch.Generator().manual_seed(number))
        wide.grad = None if number == 1 else gradient(wide, rows, number)
        narrow.grad = gradient(narrow, rows[: 2000 * number], number)
        dense.grad = torch.ones_like(dense)
        optimizer.step()
        return optimizer

    params = [table(*shape, dtype=dtype) for shape in [(3000, 19), (3000,), (5,)]]
    kernel = case.ours(params, **ALL_OPTIONS)
    kernel.set_mask(params[0], table(3000, 19) > 0)
    for number in range(3):
        reference, serial = copy.deepcopy(kernel), copy.deepcopy(kernel)
        with reference_backend():
            step(reference, number)
        torch.set_num_threads(1)
        step(serial, number)
        torch.set_num_threads(3)
        assert_close(outcome(step(kernel, number)), outcome(reference))
        assert_same_bits(everything(kernel), everything(serial))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", dict(momentum=0.9, dampening=0.2)),
        ("Adagrad", dict(lr_decay=0.1)),
        ("SparseAdam", dict(maximize=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_torchs_numbers_and_state(name, options):
    def run(libraries):
        param, optimizer = table(8, 3), None
        for step, library in enumerate(libraries):
            successor = getattr(library, name)([param], lr=0.1, **options)
            if optimizer is not None:
                successor.load_state_dict(optimizer.state_dict())
            optimizer = successor
            param.grad = gradient(param, [step, 2, step + 3, 2], step)
            optimizer.step()
        return param

    mixed = run([torch.optim, sw.optim, sw.optim, torch.optim, sw.optim])
    assert_close(mixed, run([torch.optim] * 5), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_an_embedding_and_a_linear_with_clipping_and_decay(layer):
    model = torch.nn.Sequential(layer(5, 3, sparse=True), torch.nn.Linear(3, 1)).double()
    model.to(device())
    optimizer = sw.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.1, clip_norm=0.01)
    model(torch.tensor([[1, 1, 3], [1, 3, 3]], device=device())).sum().backward()
    before = [param.detach().clone() for param in model.parameters()]
    dense = [param.grad.to_dense() for param in model.parameters()]
    norm = torch.cat([each.flatten() for each in dense]).norm()  # with repeated rows summed
    optimizer.step()
    expected = [
        w - 0.5 * (g * 0.01 / (norm + 1e-6) + 0.1 * w) for w, g in zip(before, dense, strict=True)
    ]
    expected[0][[0, 2, 4]] = before[0][[0, 2, 4]]
    assert_close(list(model.parameters()), expected)
    assert_close(optimizer.grad_norm, norm)


FORMS = {
    "two sparse dimensions": lambda dense: dense.to_sparse(),
    "no sparse dimension": lambda dense: torch.sparse_coo_tensor(
        dense.new_empty(0, 1, dtype=torch.int64), dense[None], dense.shape, check_invariants=True
    ),
    "rows": lambda dense: dense.to_sparse(1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("momentum", [0, 0.5])
@pytest.mark.parametrize("backend", [contextlib.nullcontext, reference_backend])
def test_other_sparse_forms_and_layouts(form, transposed, dtype, momentum, backend):
    def run(convert):
        param = table(4, 5, dtype=dtype).t() if transposed else table(5, 4, dtype=dtype)
        optimizer = sw.optim.SGD([param], lr=0.5, momentum=momentum, **RECIPE)
        for step in range(3):
            dense = (table(5, 4).roll(step) - 0.5).relu().to(dtype)
            param.grad = dense if step == 1 else convert(dense)
            optimizer.step()
        return everything(optimizer)

    with backend():
        assert_close(run(FORMS[form]), run(torch.clone))


def test_lars_takes_the_norm_of_the_whole_table():
    param = torch.tensor([[3.0], [4.0]], device=device())
    param.grad = sparse([0], torch.tensor([[2.0]]), (2, 1))
    sw.optim.LARS([param], 1.0, eta=0.1).step()
    assert param.flatten().tolist() == [2.5, 4]


@pytest.mark.parametrize("row", [-1, 6, 2**40, -(2**63)])
@pytest.mark.parametrize("first_step", [True, False])
def test_an_index_out_of_range_changes_nothing(row, first_step):
    dense, param = table(2), table(6, 2)
    optimizer = sw.optim.Adagrad([("dense", dense), ("embedding", param)])
    dense.grad, param.grad = torch.ones_like(dense), gradient(param, [1], 0)
    if not first_step:
        optimizer.step()
    before = outcome(optimizer)
    param.grad = gradient(param, [0, row], 0)
    with pytest.raises(IndexError, match=f"'embedding'.*index {row} .* size is 6"):
        optimizer.step()
    assert_same_bits(outcome(optimizer), before)


def test_a_nonfinite_row_skips_the_step():
    param = table(3, 2)
    optimizer = sw.optim.Ftrl([param], skip_nonfinite=True)
    param.grad = sparse([0, 2], torch.tensor([[1, 2], [torch.nan, 0]]).double(), (3, 2))
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same_bits(param, table(3, 2))


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0, "ema_decay": 0.9}], ids=str)
@pytest.mark.parametrize("row_wise", [False, True])
def test_repeats_are_added_in_their_order_whatever_the_number_of_rows(row_wise, options):
    shapes, draw = [(3000, 1), (3000, 23), (40, 32), (3000, 2, 3)], random.Random(0)
    repeated, summed = ([table(*s, dtype=torch.float32) for s in shapes] for _ in range(2))
    optimizers = [sw.optim.Adagrad(p, row_wise=row_wise, **options) for p in (repeated, summed)]
    if not repeated[0].is_cpu:
        pytest.skip("only the CPU fixes the order of the sums")
    # The kernels' chunks have 1,024 rows.
    for step, count in enumerate([2000, 1990, 0, 1, 4000, None, 1300, 1100, 3]):
        for a, b in zip(repeated, summed, strict=True):
            a.grad = b.grad = None
            if count is not None:
                rows = draw.choices(range(len(a)), k=count)
                a.grad = gradient(a, rows, step)
                places = {row: place for place, row in enumerate(dict.fromkeys(rows))}
                sums = torch.zeros(len(places), *a.shape[1:])
                np.add.at(sums.numpy(), [places[row] for row in rows], a.grad._values().numpy())
                b.grad = sparse(list(places), sums, b.shape)
        before = [each.grad._values().clone() for each in repeated if count]
        for optimizer in optimizers:
            optimizer.step()
        assert_same_bits([each.grad._values() for each in repeated if count], before)
        assert_same_bits(repeated, summed)
    assert not torch.equal(repeated[1], table(3000, 23, dtype=torch.float32))


def test_a_gradient_whose_values_are_the_weights():
    param = table(200, 4)
    optimizer = sw.optim.SGD([param], lr=0.5)
    for _ in range(2):
        expected = param - 0.5 * param.flip(0)
        param.grad = sparse(range(199, -1, -1), param, param.shape)
        optimizer.step()
        assert_close(param, expected)
