"""Models that people have published compute and train as they do in TensorFlow."""

import pytest
import torch

import stepwell as sw
from stepwell.errors import GraphError
from stepwell.formats.protos.example import Example
from tests.graph.public_models import assert_matches, value, values
from tests.public_files import expected, public, public_case

VALUES, GRADIENTS, CHANGES = 2e-4, 1e-3, 1e-2


def check_forward(case, run, check):
    inputs = values(case, check["inputs"])
    results = run.module(inputs, check["outputs"]).eval()(*inputs.values())
    results = results if isinstance(results, tuple) else [results]
    results = dict(zip(check["outputs"], results, strict=True))
    if "signature" in check:
        keywords = {key: inputs[name] for key, name in check["input_keys"].items()}
        by_key = run.signature(check["signature"]).eval()(**keywords)
        assert by_key.keys() == check["output_keys"].keys()
        for key, name in check["output_keys"].items():
            assert_matches(by_key[key], case, check["outputs"][name], VALUES)
    for name, described in check["outputs"].items():
        assert_matches(results[name], case, described, VALUES)
    if "gradients" in check:
        weights = {name for name, each in run.variables.items() if each.requires_grad}
        assert weights == set(check["trainable"])
        sum(each.square().sum() for each in results.values()).backward()
        for name, described in check["gradients"].items():
            assert_matches(run.variables[name].grad, case, described, GRADIENTS)


def check_training(case, run, check, losses):
    """`losses` yields each step's, when the step before it has been made."""
    before = {name: each.detach().clone() for name, each in run.variables.items()}
    optimizers = run.optimizers()
    assert list(optimizers) == check["steps"][0]["train_ops"]
    for step, loss in zip(check["steps"], losses, strict=True):
        assert_matches(loss, case, step["loss_value"], VALUES)
        loss.backward()
        for name, described in step.get("gradients", {}).items():
            assert_matches(run.variables[name].grad, case, described, GRADIENTS)
        for optimizer in optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
    for name, each in run.variables.items():
        if name in check["changes"]:
            assert_matches(each - before[name], case, check["changes"][name], CHANGES)
        elif each.requires_grad:
            assert torch.equal(each, before[name])


@pytest.mark.parametrize("case", public("models"))
def test_a_model_gives_tensorflows_answers(case):
    answers = expected(case)
    if answers["checks"][0]["type"] == "keras":
        for path in (case / answers["open"], case):
            with pytest.raises(GraphError, match=r"Keras's .*\(\.(h5|keras)\) format") as caught:
                sw.graph.import_run(path)
            assert f"load_model({str(case / answers['open'])!r}" in str(caught.value)
        return
    if case.name == "tf1-a3c":
        with pytest.warns(UserWarning, match="come from their initializers"):
            run = sw.graph.import_run(case)
        for strict in (True, False):
            with pytest.raises(GraphError, match="would move no weight"):
                run.optimizer(name="sync/push/RMSPropA", strict=strict)
        return
    run = sw.graph.import_run(case / answers["open"])
    for check in answers["checks"]:
        if check["type"] == "forward":
            check_forward(case, run, check)
        else:
            steps = check["steps"]
            model = run.module(steps[0]["inputs"], steps[0]["loss"])
            check_training(case, run, check, (model(**values(case, s["inputs"])) for s in steps))


def test_an_estimator_trains_from_its_records():
    case = public_case("models", "tf1-made-recommender")
    run, (check,) = sw.graph.import_run(case), expected(case)["checks"]
    model = run.module(run.features, run.losses)
    data = sw.data.TFRecordDataset(case / "more.tfrecord", batch_size=16, features=run.features)
    check_training(case, run, check, (model(**batch) for batch in data))


def test_an_exported_estimator_takes_features_as_well_as_records():
    case = public_case("models", "sm1-made-recommender")
    run, (check,) = sw.graph.import_run(case), expected(case)["checks"]
    records = value(case, check["inputs"]["input_example_tensor:0"])
    examples = [Example.FromString(each).features.feature for each in records]
    batch = {
        name: [
            list(getattr(each[name], each[name].WhichOneof("kind") or "bytes_list").value)
            for each in examples
        ]
        for name in run.features
    }
    logits = run.module(run.features, "add")(**batch)
    assert_matches(logits, case, check["outputs"]["add:0"], VALUES)
