"""TensorFlow 2's SavedModels compute and train as the models that were saved."""

import copy
import pickle
import tarfile

import pytest
import torch

import stepwell as sw
from stepwell.errors import GraphError
from stepwell.graph._ops import table
from tests.graph.recorded_models import SAVED_MODELS, answer, assert_close, saved_model
from tests.released import saved_model_run


def load(case):
    return sw.graph.import_run(saved_model(case))


def backward(outputs):
    sum(each.square().sum() for each in outputs.values() if getattr(each, "grad_fn", 0)).backward()


def gradients(run):
    return {name: each.grad for name, each in run.variables.items() if each.requires_grad}


@pytest.mark.parametrize("case", SAVED_MODELS)
def test_outputs_and_gradients_are_tensorflows(case):
    """Only what trained in TensorFlow is a parameter: no frozen layer, slot or metric."""
    folder, run = saved_model(case), load(case)
    outputs = run.signature().eval()(**answer(folder, "input"))
    assert_close(outputs, answer(folder, "output"))
    if wanted := answer(folder, "gradient"):
        backward(outputs)
    assert_close(gradients(run), wanted, 1e-4)
    assert not any("Adam" in name for name in run.variables)


@pytest.mark.parametrize("case", SAVED_MODELS)
def test_train_uses_the_saved_training_function_or_says_that_there_is_none(case):
    folder, run = saved_model(case), load(case)
    model, inputs = run.signature(), answer(folder, "input")
    if case.startswith("current") and "own_flag" not in case:
        with pytest.warns(UserWarning, match="holds no function for training"):
            model.train()
        assert_close(model.train()(**inputs), answer(folder, "output"))
    elif wanted := answer(folder, "training"):
        outputs = model.train()(**inputs)
        assert_close(dict(zip(sorted(wanted), outputs.values(), strict=True)), wanted)
        after = answer(folder, "after")
        assert_close({name: run.variables[name].detach() for name in after}, after)
    else:
        first, second = (next(iter(model.train()(**inputs).values())) for _ in range(2))
        assert torch.equal(first, second) == ("dropout" not in case)
        assert_close(model.eval()(**inputs), answer(folder, "output"))


def test_a_training_function_that_cannot_be_run_is_named_and_left_out():
    folder, model = saved_model("2.15/augmented"), load("2.15/augmented").signature()
    with pytest.warns(UserWarning, match=r"needs ops that are not supported .*ImageProjective"):
        model.train()
    assert_close(model(**answer(folder, "input")), answer(folder, "output"))


def test_a_module_by_tensors_names_trains_too_and_survives_copies():
    folder, run = saved_model("2.15/tuned"), load("2.15/tuned")
    model = run.module("serving_default_x", "StatefulPartitionedCall:0").train()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert_close({"y": each(answer(folder, "input")["x"])}, answer(folder, "training"))
    assert {"conv2d/kernel", "conv2d/bias"} < dict(model.named_buffers()).keys()


@pytest.mark.parametrize(
    ("case", "message"), [("2.15/tuned", r"starts in eval\(\)"), ("current/tuned", "no function")]
)
def test_training_without_choosing_a_mode_warns_once(case, message):
    model, inputs = load(case).signature(), answer(saved_model(case), "input")
    outputs = model(**inputs)
    assert_close(outputs, answer(saved_model(case), "output"))
    with pytest.warns(UserWarning, match=message):
        backward(outputs)
    backward(model(**inputs))


def test_a_gradient_that_was_not_saved_is_refused_by_name(monkeypatch):
    folder, run = saved_model("current/gradients_left_out"), load("current/gradients_left_out")
    outputs = run.signature().eval()(**answer(folder, "input"))
    assert_close(outputs, answer(folder, "output"))
    with pytest.raises(GraphError, match=r"IdentityN_2 .* custom gradient 'CustomGradient-\d+'"):
        backward(outputs)

    monkeypatch.setattr(table, "_OPS", dict(table.table()))
    nodes = (node for node in run._imported.graph if node.op == "IdentityN")
    _, reversal, softplus = (node.get("_gradient_op_type") for node in nodes)

    @sw.graph.register_op(reversal)
    def reverse(y, h):
        return y.detach() - 0.5 * (h - h.detach()), h

    @sw.graph.register_op(softplus)
    def steady(y, h):
        return y.detach() + torch.nn.functional.softplus(h) * 0, h

    backward(run.signature().eval()(**answer(folder, "input")))
    assert_close({"v": run.variables["v"].grad}, {"v": answer(folder, "gradient")["v"]})


def test_signatures_are_listed_with_their_keys():
    run = load("2.15/two_heads")
    (signature,) = run.signatures.values()
    assert str(signature) == (
        "(p: float32[?, 3]; q: float32[?, 3]) -> (a: float32[?, 2]; b: float32[?, 2])"
    )
    assert signature.inputs["p"].name == "serving_default_p:0"
    assert list(run.inputs) == ["serving_default_p", "serving_default_q"]
    with pytest.raises(GraphError, match=r"no signature 'predict'. It has 'serving_default'"):
        run.signature("predict")
    with pytest.raises(TypeError, match="'q' is missing"):
        run.signature()(p=torch.zeros(1, 3))


def test_text_may_be_given_as_str():
    folder = saved_model("current/tables")
    outputs = load("current/tables").signature()(word=["cat", "", "東京", "dog"])
    assert_close(outputs, answer(folder, "output"))


@pytest.mark.parametrize("kind", saved_model_run.OPTIMIZERS)
def test_a_run_that_trained_the_frozen_layers_resumes_without_their_slots(kind, tmp_path):
    with tarfile.open(saved_model_run.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    before = dict(sw.load_checkpoint(tmp_path / kind))
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        model, optimizer = saved_model_run.train(saved_model("2.15/tuned"), tmp_path / kind, 4)
    assert sum("conv2d/kernel as parameters" in str(each.message) for each in caught) == 1
    assert [int(slots["step"]) for slots in optimizer.state.values()] == [4] * 4
    after = model.state_dict()
    assert torch.equal(after["conv2d/kernel"], before["conv2d/kernel"])
    assert not torch.equal(after["y/kernel"], before["y/kernel"])
