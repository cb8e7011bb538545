"""Muon, Adafactor, Lion and row-wise Adagrad, against torch's and against their formulas."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import stepwell as sw
from stepwell.optim import _muon, _state_dict
from stepwell.optim._newton_schulz import orthogonalised
from tests.helpers import assert_same_bits
from tests.optim.cases import all_parameters, give_gradients, outcome, train
from tests.optim.test_rows_and_columns import backend, parameters  # noqa: F401

MATRICES = [(16, 24), (24, 16), (16, 24), (1, 9), (96, 200), (200, 96)]
ANY_SHAPES = [(), (7,), (5, 7), (7, 1), (2, 3, 4), (3, 2, 3, 3), (40, 300)]
COEFFICIENTS = (3.4445, -4.775, 2.0315)


def assert_moved_alike(ours, torchs, start, tolerance):
    for a, b, first in zip(all_parameters(ours), all_parameters(torchs), start, strict=True):
        assert (a - b).norm() <= tolerance * (b - first).norm()


@pytest.mark.parametrize("name", ["Muon", "Adafactor"])
def test_signature_and_defaults_are_torchs(name):
    ours, torchs = getattr(sw.optim, name), getattr(torch.optim, name)
    expected = list(inspect.signature(torchs).parameters.values())
    found = list(inspect.signature(ours).parameters.values())[: len(expected)]
    assert [(p.name, p.kind) for p in found] == [(p.name, p.kind) for p in expected]
    assert ours(parameters(MATRICES)).defaults == torchs(parameters(MATRICES)).defaults


@pytest.mark.parametrize("ns_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(nesterov=False, momentum=0.5, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        dict(ns_steps=7, ns_coefficients=(2.0, -1.5, 0.5), eps=30.0, adjust_lr_fn="original"),
    ],
)
def test_muon_follows_torchs_and_swaps_state_with_it(settings, ns_dtype):
    params = parameters(MATRICES)
    optimizer = train(sw.optim.Muon(params, 0.02, **settings, ns_dtype=ns_dtype), 2, gaps=True)
    for step, successor in enumerate(
        [torch.optim.Muon(params), sw.optim.Muon(params, ns_dtype=ns_dtype)], 2
    ):
        successor.load_state_dict(optimizer.state_dict())
        assert_same_bits(outcome(successor), outcome(optimizer))
        optimizer = train(successor, [step], gaps=True)
    torchs = train(torch.optim.Muon(parameters(MATRICES), 0.02, **settings), 4, gaps=True)
    assert_close(outcome(optimizer)[1], outcome(torchs)[1])
    # torch's own result is 1 to 2% from the exact iteration, since it is in bfloat16.
    assert_moved_alike(optimizer, torchs, parameters(MATRICES), 0.03)


@pytest.mark.parametrize("power", [0, 0.5, 1, 2, 8])
@pytest.mark.parametrize("is_tall", [False, True])
def test_iterating_on_the_gram_matrix_is_about_as_accurate_as_torchs_way(power, is_tall):
    left, values, right = torch.linalg.svd(parameters([(128, 300)], torch.float64)[0], False)
    gradient = left * values * torch.arange(1, 129) ** -float(power) @ right
    exact = gradient / gradient.norm()
    for _ in range(5):
        gram = exact @ exact.T
        exact = (
            COEFFICIENTS[0] * exact
            + (COEFFICIENTS[1] * gram + COEFFICIENTS[2] * gram @ gram) @ exact
        )
    gradient, exact = (gradient.T, exact.T) if is_tall else (gradient, exact)

    weight = torch.zeros_like(gradient)
    weight.grad = gradient
    torch.optim.Muon([weight], lr=min(1, 128 / len(weight)) ** 0.5, momentum=0).step()
    torchs_error = (weight + exact).norm()
    for dtype, allowed in [(torch.bfloat16, 2), (torch.float32, 0.05)]:
        found = orthogonalised(gradient.to(dtype)[None], COEFFICIENTS, 5, 1e-7)
        assert (found[0] - exact).norm() <= allowed * torchs_error
        assert torch.linalg.matrix_norm(found[0].float(), 2) < 1.3


@pytest.mark.parametrize("ns_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_matrix_has_the_same_bits_alone_as_in_a_stack(ns_dtype):
    torch.set_num_threads(2)
    shapes = [(64, 64), (64, 64), (96, 384), (96, 384)]
    together = train(sw.optim.Muon(parameters(shapes), ns_dtype=ns_dtype), 1)
    for param, alone in zip(all_parameters(together), parameters(shapes), strict=True):
        alone.grad = param.grad
        sw.optim.Muon([alone], ns_dtype=ns_dtype).step()
        assert_same_bits(alone, param)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_is_a_matrix_with_a_row_for_each_output(layout):
    (kernel,) = parameters([(20, 2, 3, 3)])
    kernel, matrix = kernel.clone(memory_format=layout), kernel.flatten(1)
    matrix.grad = train(sw.optim.Muon([kernel]), 1).param_groups[0]["params"][0].grad.flatten(1)
    sw.optim.Muon([matrix]).step()
    assert_same_bits(kernel.flatten(1), matrix)


def test_other_groups_are_adamw_under_the_same_norm_and_average(backend):  # noqa: F811
    shapes, options = [(6, 8), (6, 8), (5,), (4, 3)], dict(lr=0.01, clip_norm=1.0, ema_decay=0.5)
    params, twins = parameters(shapes), parameters(shapes)
    groups = [{"params": params[:2]}, {"params": params[2:], "use_muon": False}]
    muon = sw.optim.Muon(groups, adjust_lr_fn="match_rms_adamw", **options)
    adamw = sw.optim.AdamW(twins, weight_decay=0.1, **options)
    results = []
    for optimizer in (muon, adamw):
        with train(optimizer, 3).averaged():
            results.append((outcome(optimizer)[0][2:], outcome(optimizer)[1][2:]))
    assert_close(*results)
    assert_close(muon.grad_norm, adamw.grad_norm)


def test_a_vector_in_a_muon_group_is_refused_with_the_fix():
    model, message = nn.Linear(3, 3), r"parameter 'bias' has shape \(3,\).*muon_groups"
    with pytest.raises(ValueError, match=message):
        sw.optim.Muon(model.named_parameters())
    optimizer = sw.optim.Muon([model.weight])
    with pytest.raises(ValueError, match=r'parameter 0 has shape.*"use_muon": False'):
        optimizer.add_param_group({"params": iter([model.bias])})
    optimizer.add_param_group({"params": iter([model.bias]), "use_muon": False})
    optimizer.param_groups[1]["use_muon"] = True
    before = model.weight.clone()
    with pytest.raises(ValueError, match="muon_groups"):
        train(optimizer, 1)
    assert_same_bits(model.weight, before)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("Muon", dict(ns_steps=100)),
        ("Muon", dict(ns_coefficients=(1, 2))),
        ("Muon", dict(adjust_lr_fn="rms")),
        ("Muon", dict(momentum=-1)),
        ("Muon", dict(betas=(0.9, 0.95))),
        ("Muon", dict(ns_dtype=torch.float16)),
        ("Adafactor", dict(eps=1e-3)),
        ("Adafactor", dict(eps=(-1, 1))),
        ("Adafactor", dict(d=0.5)),
        ("Adafactor", dict(beta2_decay=0.8)),
        ("Lion", dict(betas=(0.9, 1))),
        ("Adagrad", dict(row_wise="yes")),
    ],
)
def test_a_bad_setting_is_named(name, setting):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(setting))}"):
        getattr(sw.optim, name)(parameters(MATRICES), **setting)


@pytest.mark.parametrize("first", [False, True])
def test_a_resumed_run_keeps_the_precision_that_its_first_cpu_chose(first, monkeypatch, recwarn):
    def on_cpu(has_bfloat16):
        for module in (_muon, _state_dict):
            monkeypatch.setattr(module, "cpu_multiplies_bfloat16", lambda: has_bfloat16)

    on_cpu(first)
    params = parameters(MATRICES[:2])
    saved = train(sw.optim.Muon(params), 2).state_dict()
    on_cpu(not first)
    resumed = sw.optim.Muon(params)
    resumed.load_state_dict(saved)
    assert sum("ns_dtype=torch.float32" in str(each.message) for each in recwarn) == first
    dtype = torch.bfloat16 if first else torch.float32
    expected = train(sw.optim.Muon(parameters(MATRICES[:2]), ns_dtype=dtype), 3)
    assert_same_bits(outcome(train(resumed, [2])), outcome(expected))


def muon_names(model, **options):
    groups = {
        group["use_muon"]: dict(group["params"]) for group in sw.optim.muon_groups(model, **options)
    }
    assert sum(map(len, groups.values())) == len(list(model.parameters()))
    return list(groups.get(True, ()))


class LanguageModel(nn.Module):
    def __init__(self, head, *, tied=False):
        super().__init__()
        self.start = nn.Parameter(torch.zeros(4, 8))
        self.table = nn.Embedding(10, 8)
        self.add_module(head, nn.Linear(8, 10))  # not the last to be made
        self.attention = nn.MultiheadAttention(8, 2)
        self.norm = nn.LayerNorm([4, 8])
        if tied:
            self.get_submodule(head).weight = self.table.weight


def test_muon_groups_leave_embeddings_outputs_and_vectors_to_adamw():
    hidden = ["attention.in_proj_weight", "attention.out_proj.weight"]
    assert muon_names(LanguageModel("lm_head")) == hidden
    assert muon_names(LanguageModel("decode", tied=True)) == hidden
    assert muon_names(LanguageModel("head"), exclude="in_proj") == hidden[1:]
    assert muon_names(nn.Sequential(LanguageModel("fc"))) == [f"0.{name}" for name in hidden]
    declared = LanguageModel("decode")
    declared.get_output_embeddings = lambda: declared.decode
    assert muon_names(declared) == hidden
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.GRU(4, 4), nn.Linear(4, 1)]
    assert muon_names(nn.Sequential(*layers)) == ["0.weight", "2.weight_ih_l0", "2.weight_hh_l0"]
    assert muon_names(nn.Linear(4, 4)) == []


def test_muon_groups_know_a_parametrised_layer_and_a_stack_of_experts():
    experts = nn.ParameterDict({"weight": torch.ones(3, 4, 4)})
    layers = [nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 4), nn.Linear(4, 9)]
    *hidden, output = map(nn.utils.parametrizations.weight_norm, layers)
    found = muon_names(nn.Sequential(*hidden, experts, output))
    assert found == [f"{n}.parametrizations.weight.original1" for n in (1, 2)]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(2, 2).parameters(), {}, "not its parameters"),
        (nn.LazyLinear(2), {}, "Call it once"),
        (nn.Linear(2, 2), dict(exclude="wieght"), "matches no parameter"),
    ],
)
def test_muon_groups_explain_a_mistake(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sw.optim.muon_groups(model, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "settings",
    [{}, dict(lr=0.9, beta2_decay=-0.5, eps=(0.7, 2.0), d=1.1, weight_decay=0.1, maximize=True)],
)
def test_adafactor_follows_torchs_and_swaps_state_with_it(settings, dtype):
    params = parameters(ANY_SHAPES, dtype)
    optimizer = train(sw.optim.Adafactor(params, **settings), 3, gaps=True)
    for kind, steps in [(torch.optim.Adafactor, [3]), (sw.optim.Adafactor, [4, 5])]:
        successor = kind(params)
        successor.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert_same_bits(outcome(successor), outcome(optimizer))
        optimizer = train(successor, steps, gaps=True)
    torchs = train(torch.optim.Adafactor(parameters(ANY_SHAPES, dtype), **settings), 6, gaps=True)
    assert_close(outcome(optimizer), outcome(torchs))


def lion(w, g, s):
    mean = s.get("exp_avg", 0)
    s["exp_avg"] = 0.99 * mean + 0.01 * g
    return w - 0.1 * ((0.9 * mean + 0.1 * g).sign() + 0.2 * w)


def row_wise_adagrad(w, g, s):
    g = g + 0.2 * w
    s["sum"] = s.get("sum", 0) + ((g * g).mean(-1, keepdim=True) if w.dim() > 1 else g * g)
    return w - 0.1 * g / (s["sum"].sqrt() + 1e-10)


@pytest.mark.parametrize(
    ("name", "settings", "formula"),
    [("Lion", {}, lion), ("Adagrad", dict(row_wise=True), row_wise_adagrad)],
)
def test_the_formula(name, settings, formula):
    params, weights = (parameters(ANY_SHAPES, torch.float64) for _ in range(2))
    optimizer = getattr(sw.optim, name)(params, lr=0.1, weight_decay=0.2, **settings)
    slots = [{"step": torch.tensor(4.0)} for _ in params]
    for step in range(4):
        give_gradients(optimizer, step)
        optimizer.step()
        weights = [formula(w, p.grad, s) for w, p, s in zip(weights, params, slots, strict=True)]
    assert_close(outcome(optimizer), (weights, slots))


@pytest.mark.parametrize(("name", "settings"), [("Adafactor", {}), ("Adagrad", {"row_wise": True})])
def test_small_state_in_triton(name, settings):
    from tests.kernels.interpreter import interpreted

    def run():
        kind = getattr(sw.optim, name)
        return outcome(train(kind(parameters(ANY_SHAPES[:-1]), **settings), 2, gaps=True))

    with interpreted():
        found = run()
    assert_close(found, run())
