"""Rules with means, small slots and functions of whole matrices, on every back end."""

import contextlib
import copy
import io
from unittest import mock

import pytest
import torch

import stepwell as sw
from stepwell.kernels import plan
from stepwell.kernels.cpu import launch
from stepwell.optim import _scratch
from stepwell.optim._interface import backends_of
from stepwell.optim.rules import mean, norm, on_matrices, sqrt
from tests.helpers import assert_same_bits, reference_backend
from tests.optim.cases import ALL_OPTIONS, all_parameters, everything, give_gradients, train

SHAPES = [(5, 7), (2, 3, 19), (1, 1), (37, 300), (5, 7)]


class Custom(sw.optim.FusedOptimizer):
    def __init__(self, params, lr=0.1, power=2.0, **options):
        super().__init__(params, dict(lr=lr, power=power), **options)


class Means(Custom):
    """Has a slot of every extent, and some that are made from others' old values."""

    def rule(self, w, g, s, h):
        s.count += 1
        s.lagging = s.row
        s.row = 0.5 * s.row + mean(g * g, over="rows")
        s.column = 0.5 * s.column + mean(abs(g), over="columns") + s.whole
        s.matrix = mean(s.row, over="columns") + mean(s.column, over="rows")
        s.whole = 0.5 * s.whole + mean(abs(g - w), over="all")
        scale = s.matrix * norm(s.column) / (s.count + mean(s.row) + mean(g * g) + s.lagging)
        return w - h.lr * (g - mean(g, "rows")) * scale / sqrt(s.row * s.column)


def means_in_torch(w, g, s):
    def of(name):
        return s.get(name, 0.0)

    s["count"] = torch.ones_like(w) + of("count")
    row = (g * g).mean(-1, keepdim=True)
    s["lagging"], s["row"] = torch.zeros_like(row) + of("row"), 0.5 * of("row") + row
    s["column"] = 0.5 * of("column") + g.abs().mean(-2, keepdim=True) + of("whole")
    s["matrix"] = s["row"].mean(-2, keepdim=True) + s["column"].mean(-1, keepdim=True)
    s["whole"] = 0.5 * of("whole") + (g - w).abs().mean()
    below = s["count"] + s["row"].mean() + (g * g).mean() + s["lagging"]
    scale = s["matrix"] * s["column"].norm() / below
    return w - 0.1 * (g - g.mean(-1, keepdim=True)) * scale / (s["row"] * s["column"]).sqrt()


def softened(matrices, power):
    return matrices.softmax(-2) ** power


class Whole(Custom):
    """Has a norm before the function, and a mean after it."""

    def rule(self, w, g, s, h):
        s.sum += g
        soft = on_matrices(softened, s.sum / norm(g), power=h.power)
        return w - h.lr * soft / mean(soft, over="rows") - on_matrices(torch.tril, g)


def whole_in_torch(w, g, s):
    s["sum"] = s.get("sum", 0) + g
    soft = softened((s["sum"] / g.norm()).flatten(1), 2).view_as(w)
    return w - 0.1 * soft / soft.mean(-1, keepdim=True) - g.flatten(1).tril().view_as(w)


class RowWise(Custom):
    def rule(self, w, g, s, h):
        s.square += mean(g * g, over="rows")
        s.size += mean(abs(w), over="rows")
        return w - h.lr * (g / sqrt(s.square + 1) + s.size)


def parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@contextlib.contextmanager
def batched():
    with (
        mock.patch.object(launch, "can_run", return_value=False),
        mock.patch.object(plan, "_prefers_batches", return_value=True),
    ):
        yield


@pytest.fixture(params=["cpu", "reference", "batched", "triton"])
def backend(request):
    if request.param == "triton":
        from tests.kernels.interpreter import interpreted
    else:
        interpreted = None
    switches = dict(
        cpu=contextlib.nullcontext, reference=reference_backend, batched=batched, triton=interpreted
    )
    with switches[request.param]():
        yield request.param


@pytest.mark.parametrize(("kind", "formula"), [(Means, means_in_torch), (Whole, whole_in_torch)])
def test_a_rule_follows_its_formula(backend, kind, formula):
    shapes = [(5, 7), (2, 3, 19), (34, 35), (5, 7)] if backend == "triton" else SHAPES
    optimizer = kind(parameters(shapes), clip_norm=1e6)
    weights, slots = parameters(shapes, torch.float64), [{} for _ in shapes]
    for step in range(3):
        give_gradients(optimizer, step, gaps=True)
        optimizer.step()
        for index, param in enumerate(all_parameters(optimizer)):
            if param.grad is not None:
                weights[index] = formula(weights[index], param.grad.double(), slots[index])
    for param, weight, expected in zip(all_parameters(optimizer), weights, slots, strict=True):
        found = {key: value for key, value in optimizer.state[param].items() if key != "step"}
        torch.testing.assert_close(
            (param, found), (weight, expected), check_dtype=False, rtol=2e-5, atol=1e-5
        )
    assert backends_of(optimizer) == {"reference" if backend == "batched" else backend}


@pytest.mark.parametrize("kind", [Means, Whole])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_kernels_match_the_reference_with_every_option(kind, dtype):
    params = parameters([(5, 7), (3, 0, 4), (0, 4), (4, 0), (2, 70, 530), (9, 4)], dtype)
    params[-1] = params[-1].t()
    kernel = train(kind(params, **ALL_OPTIONS), 2)
    reference = copy.deepcopy(kernel)
    train(kernel, [2], gaps=True)
    with reference_backend():
        train(reference, [2], gaps=True)
    torch.testing.assert_close(everything(kernel)[0], everything(reference)[0])


def test_means_have_the_same_bits_at_any_thread_count():
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(everything(train(Means(parameters([(300, 700), (900, 3, 3)])), 2)))
    assert_same_bits(*results)


def test_small_slots_stay_float32_and_resume():
    def make():
        return Means(parameters([(5, 1), (2, 3, 4)]), state_dtype=torch.bfloat16)

    first, second, file = train(make(), 2), make(), io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file))
    for old, new in zip(all_parameters(first), all_parameters(second), strict=True):
        new.copy_(old)
    assert_same_bits(everything(train(second, [2])), everything(train(first, [2])))
    state = second.state[all_parameters(second)[1]]
    assert {key: (tuple(slot.shape), slot.dtype) for key, slot in state.items()} == {
        "step": ((), torch.float32),
        "count": ((2, 3, 4), torch.bfloat16),
        "lagging": ((2, 3, 1), torch.float32),
        "row": ((2, 3, 1), torch.float32),
        "column": ((2, 1, 4), torch.float32),
        "matrix": ((2, 1, 1), torch.float32),
        "whole": ((), torch.float32),
    }


def test_a_small_slot_of_the_wrong_shape_is_refused():
    optimizer = train(Means(parameters([(5, 7)])), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["row"] = torch.zeros(5, 7)
    with pytest.raises(ValueError, match=r"'row' of parameter 0 .* \(5, 7\), but .* \(5, 1\)"):
        optimizer.load_state_dict(saved)
    optimizer.state[all_parameters(optimizer)[0]]["column"].resize_(1, 2)
    with pytest.raises(ValueError, match=r"'column' of parameter 0 .* \(1, 2\), but .* \(1, 7\)"):
        optimizer.step()


@pytest.mark.parametrize(("shape", "sparse_dims"), [((9, 18), 1), ((9, 2, 5), 1), ((9, 4), 2)])
def test_a_sparse_gradient_moves_only_its_rows(backend, shape, sparse_dims):
    sparse, dense = RowWise(parameters([shape])), RowWise(parameters([shape]))
    (table,), (whole,) = all_parameters(sparse), all_parameters(dense)
    touched, before = torch.tensor([1, 4, 8]), table.clone()
    whole.grad = torch.zeros(shape).index_copy_(0, touched, before[touched].sin())
    whole.grad[4, 1] *= sparse_dims == 1
    table.grad = whole.grad.to_sparse(sparse_dims)
    for optimizer in (sparse, dense) * 2:
        optimizer.step()
    torch.testing.assert_close(table, before.index_copy_(0, touched, whole[touched]))
    for name in ("square", "size"):
        slot = dense.state[whole][name]
        expected = torch.zeros_like(slot).index_copy_(0, touched, slot[touched])
        torch.testing.assert_close(sparse.state[table][name], expected)


@pytest.mark.parametrize("kind", [Means, Whole])
def test_a_sparse_gradient_acts_as_the_dense_one_where_rows_depend_on_others(kind):
    results = []
    for convert in (torch.clone, lambda gradient: gradient.to_sparse(1)):
        optimizer = kind(params := parameters([(6, 4)]))
        params[0].grad = convert(params[0] * torch.tensor([[1.0], [0], [0], [1], [0], [1]]))
        optimizer.step()
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_matrices_are_stacked_by_shape_within_bounded_space(backend, monkeypatch):
    monkeypatch.setattr(_scratch, "_WAVE_ON_CPU", 30)
    seen = []

    def doubled(matrices):
        seen.append((tuple(matrices.shape), matrices.dtype, matrices.data_ptr()))
        return matrices.mul_(2)

    class Doubling(Custom):
        def rule(self, w, g, s, h):
            return w - (on_matrices(doubled, g, dtype=torch.bfloat16) if w.ndim > 1 else g)

    params = [torch.zeros(shape) for shape in [(3, 4), (4,), (3, 4), (2, 2, 9), (3, 4)]]
    optimizer = Doubling(params, skip_nonfinite=True)
    for number, param in enumerate(params):
        param.grad = torch.full_like(param, number)
    optimizer.step()
    assert [param.unique().tolist() for param in params] == [[0], [-1], [-4], [-6], [-8]]
    assert [shape for shape, _, _ in seen] == [(2, 3, 4), (1, 2, 18), (1, 3, 4)]
    assert {each[1:] for each in seen} == {(torch.bfloat16, seen[0][2])}
    assert backends_of(optimizer) == {backend}

    params[1].grad[0] = torch.nan
    optimizer.step()
    assert [param.unique().tolist() for param in params] == [[0], [-1], [-4], [-6], [-8]]
    assert optimizer.skipped_steps == 1


def test_the_function_may_return_a_view_of_its_argument():
    class Transposing(Custom):
        def rule(self, w, g, s, h):
            return on_matrices(lambda matrices: matrices.mT, g)

    (param,) = all_parameters(train(Transposing(parameters([(4, 4)])), 1))
    assert_same_bits(param, param.grad.T)


def test_a_new_setting_reaches_the_function():
    changed, constant = Whole(parameters(), lr=0.0), Whole(parameters(), lr=0.0, power=3.0)
    for optimizer in (changed, constant):
        train(optimizer, 1).param_groups[0].update(lr=0.1, power=3.0)
    assert_same_bits(everything(train(changed, [1])), everything(train(constant, [1])))


@pytest.mark.parametrize("kind", [Means, Whole])
@pytest.mark.parametrize(
    ("unfit", "message"),
    [
        (torch.ones(4), r"parameter 1 of group 0 has shape \(4,\).*w.ndim < 2"),
        (torch.ones(2, 2, dtype=torch.complex64), "must be real, but parameter 1 of group 0"),
    ],
)
def test_a_parameter_that_the_rule_cannot_take_is_refused_first(kind, unfit, message):
    optimizer = kind([fit := torch.ones(3, 3), unfit])
    with pytest.raises(sw.errors.StepwellError, match=message):
        train(optimizer, 1)
    assert fit.eq(1).all()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda g, h: mean(g, over="row"), ValueError, "over must be"),
        (lambda g, h: on_matrices(g, torch.tril), TypeError, "a function and then a value"),
        (lambda g, h: on_matrices(softened, g, power=2 * h.lr), TypeError, "'power'.*a setting"),
        (lambda g, h: on_matrices(torch.tril, g, dtype=torch.int8), TypeError, "dtype"),
        (lambda g, h: on_matrices(lambda m: m.mT, g), ValueError, r"\(1, 2, 3\), got shape"),
    ],
)
def test_misuse_is_explained_before_any_weight_changes(use, error, message):
    class Wrong(Custom):
        def rule(self, w, g, s, h):
            return w - (use(g, h) if w.ndim > 1 else g)

    optimizer = Wrong(params := [torch.ones(2), torch.ones(2, 3)])
    with pytest.raises(error, match=message):
        train(optimizer, 1)
    assert all(param.eq(1).all() for param in params)
