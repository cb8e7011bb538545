"""A part of a graph behaves as any other `nn.Module`."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch

import stepwell as sw
from stepwell.errors import GraphError, NonFiniteError
from stepwell.formats.protos.tensor import DataType
from stepwell.graph._ops import table
from stepwell.graph._run import run_from
from tests.graph import recorded_graphs as recorded
from tests.graph import recorded_training
from tests.graph.recorded_graphs import constant, node, placeholder, run_of

X, LABELS = torch.tensor([[1.0, 2.0], [3.0, -1.0]]), torch.tensor([1, 3])


@pytest.fixture
def imported(tmp_path):
    return lambda name: sw.graph.import_run(recorded.unpack(name, tmp_path / name))


@pytest.fixture
def run(imported):
    return imported("updates_on_the_train_op-reference")


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(table, "_OPS", dict(table.table()))
    return sw.graph.register_op


def changed_by(run, call):
    before = copy.deepcopy(dict(run.variables))
    call()
    return {name for name, each in run.variables.items() if not torch.equal(each, before[name])}


@pytest.mark.filterwarnings("ignore:.*initializers. unused$")
def test_state_is_named_as_in_the_graph_and_has_no_slots(run, imported):
    model = run.module(["x", "labels"], "loss")
    assert [name for name, _ in model.named_parameters()] == ["w", "table"]
    assert [name for name, _ in model.named_buffers()] == ["centres", "smooth"]
    dotted = imported("partitioned_and_renamed-reference").module([], "second.w")
    assert list(dotted.state_dict()) == ["second_w"]
    assert (
        run.module([], "beta1_power")()
        == run._imported.restorer.saved("beta1_power")
        == pytest.approx(0.9)
    )


def test_modules_go_on_sharing(run):
    a, b = (run.module(["x", "labels"], "loss") for _ in range(2))
    state, centres = copy.deepcopy(a.state_dict()), run.variables["centres"]

    def assert_shared():
        for name, each in b.state_dict(keep_vars=True).items():
            assert each is getattr(a, name) is run.variables[name]

    a.double()
    assert_shared()
    assert centres is b.centres
    assert b(X, LABELS).dtype == torch.float64
    a.load_state_dict(state, assign=True)
    assert_shared()
    assert b(X, LABELS).dtype == torch.float32


def test_constants_and_inputs_follow_the_parameters(imported):
    model = imported("batch_norm-reference").module("x", "batch_normalization_1/batchnorm/add_1")
    output = model.to("meta")(torch.ones(4, 2, 2, 3))
    assert (output.device.type, output.shape) == ("meta", (4, 12))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies_share_only_with_each_other(run, clone):
    model = run.module(["x", "labels"], "loss")
    a, b = clone([model, run.module([], "centres")])
    assert not changed_by(run, lambda: a.double()(X, LABELS))
    assert a.centres is b.centres
    model(X, LABELS)
    torch.testing.assert_close(b().float(), model.centres)


def test_functional_call(run):
    model = run.module(["x", "labels"], "loss").eval()
    zeros = {name: torch.zeros_like(each) for name, each in model.state_dict().items()}
    assert torch.func.functional_call(model, zeros, (X, LABELS)) == 0


def test_a_session_starts_at_the_runs_step_and_resumes(imported, tmp_path):
    def train(folder, *limits):
        for limit in limits:
            run = imported("updates_on_the_train_op-resource")
            model = run.module(["x", "labels"], "loss")
            given = dict(optimizer=sw.optim.Adam(model.parameters()), data=[(X, LABELS)] * 2)
            with sw.Session(
                tmp_path / folder, model=model, init=lambda run=run: run, max_steps=limit, **given
            ) as session:
                for batch in session:
                    steps.append(session.step)
                    session.minimize(model(*batch))
        return model.state_dict()

    steps = []
    torch.testing.assert_close(train("a", 9), train("b", 7, 9), rtol=0, atol=0)
    assert steps == [5, 6, 7, 8] * 2


def test_a_loss_that_waits_for_the_train_op_does_not_run_it(run):
    model = run.module(["x", "labels"], "train_tensor")
    assert changed_by(run, lambda: model(X, LABELS)) == {"centres", "smooth"}


def test_a_module_updates_only_its_own_networks(imported):
    run = imported("two_networks-reference")
    for inputs, output, networks in [
        ("z", "fake", {"generator"}),
        ("z", "fake_score", {"generator", "critic"}),
        ("fake", "fake_score", {"critic"}),
        ("real", "real_score", {"critic"}),
    ]:
        names = changed_by(run, lambda model=run.module(inputs, output): model(X))  # noqa: B008
        assert {name.partition("/")[0] for name in names} == networks


def test_an_update_that_lacks_an_input_is_named(run):
    model = run.module(["x", "GatherV2"], "add")
    with pytest.warns(UserWarning, match="does not update centres, smooth.*lacks: labels"):
        assert not changed_by(run, lambda: model(X, X))


def test_later_updates_do_not_spoil_the_backward_pass(imported):
    run = imported("averages_in_a_cond-reference")
    model, x = run.module(["x", "training"], "mul_1"), torch.rand(4, 3, requires_grad=True)
    model(x, True)
    (expected,) = torch.autograd.grad(model(x, False).sum(), x)
    output = model(x, False)
    model(x * 2, True)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0], expected)


def test_inputs_are_cast_and_checked(run):
    model = run.module(["x", "labels"], "loss").eval()
    assert model(X.double().numpy(), labels=[1.0, 3.0]) == model(X, LABELS)
    for error, message, inputs in [
        (ValueError, r"shape \[2\], but the graph takes x: float32\[\?, 2\]", [X[0], LABELS]),
        (ValueError, "'labels' has values that are not torch.int32", [X, [0.5, 1]]),
        (ValueError, "'labels' has values that are not torch.int32", [X, np.array([2**32, 1])]),
        (TypeError, "'labels' is missing", [X]),
        (TypeError, "'x' must be a tensor or numbers", ["x", LABELS]),
        (TypeError, "got 3 inputs", [X, X, X]),
    ]:
        with pytest.raises(error, match=message):
            model(*inputs)


def test_wrong_names(run):
    with pytest.raises(GraphError, match=r"no node 'lables'\. Nearest: 'labels'"):
        run.module(["x", "lables"], "loss")
    with pytest.raises(GraphError, match="The outputs need 'labels'"):
        run.module("x", "loss")
    with pytest.raises(GraphError, match="has no output 1"):
        run.module(["x", "labels"], "loss:1")(X, LABELS)
    with pytest.raises(ValueError, match="each tensor once"):
        run.module(["x", "x:0"], "loss")


def test_unsupported_ops_are_listed_together_with_a_cut(imported):
    run = imported("queue-reference")
    with pytest.raises(GraphError, match="FIFOQueueV2, PyFunc, QueueDequeueManyV2, ReadFile"):
        run.module([], ["add", "python", "file"])
    with pytest.raises(GraphError, match="add to the inputs: 'batch', 'batch:1'"):
        run.module([], "add")


def test_a_variables_read_can_be_fed(run):
    assert run.module(["x", "w/read"], "mul")(X, torch.tensor([2.0, 0.0])).tolist() == [
        [2, 0],
        [6, 0],
    ]


def test_tensors_inside_control_flow(imported):
    run = imported("dead_branch-reference")
    with pytest.raises(GraphError, match=r"cond/mul \(Mul\).*not taken"):
        run.module(["x", "index"], "cond/mul")([1, 2, 3], 7)
    model = run.module(["cond/Const", "x", "index"], "cond/Merge")
    assert model(5, [0, 0, 0], 7) == 5
    assert model(5, [0, 0, 0], 1) == 0
    run = imported("map_and_scan-reference")
    for inputs, output in [("x", "map/while/Sin"), (["x", "map/while/Sin"], "scan/while/Exit")]:
        with pytest.raises(GraphError, match="inside a while loop"):
            run.module(inputs, [output, "map/TensorArrayStack/TensorArrayGatherV3"])


def test_checks(imported, capsys):
    run = imported("checks-resource")
    model = run.module("x", "CheckNumerics")
    with pytest.raises(GraphError, match=r"\(Assert\): assertion failed: \[too large\]"):
        model([1, 200])
    with pytest.raises(NonFiniteError, match="divided: the tensor has NaN"):
        model([1, 0])
    with pytest.raises(GraphError, match=r"In mul \(Mul\): The size of tensor a \(3\)"):
        model([1, 2, 3])
    assert run.module("x", "printed")([1, 2]).tolist() == [1, 2]
    assert capsys.readouterr().err == "seen [1.0...]\n"
    with pytest.raises(RuntimeError, match="PreventGradient"):
        run.module("x", "prevented")([1, 2]).sum().backward()


def test_constants_are_folded_and_intermediates_freed(register):
    results = []

    @register("Counted")
    def counted(x):
        alive = sum(each() is not None for each in results)
        results.append(weakref.ref(y := x + 1))
        seen.append(alive)
        return y

    seen = []
    chain = [node(f"n{i + 1}", "Counted", f"n{i}") for i in range(4)]
    run = run_of(constant("n0", 0), *chain)
    assert run.module("n0", "n4")(0) == 4
    assert seen == [0, 1, 1, 1]
    folded = run.module([], "n4")
    seen.clear()
    folded().add_(1)
    assert (folded(), seen) == (4, [])


def test_a_first_call_in_inference_mode_does_not_spoil_training():
    model = run_of(placeholder("x"), constant("k", 3), node("y", "Mul", "x", "k")).module("x", "y")
    with torch.inference_mode():
        model.eval()(1)
    model(x := torch.ones((), requires_grad=True)).backward()
    assert x.grad == 3


def test_casts_to_float32_follow_the_modules_dtype():
    names, run = recorded_training.answer("lstm")["inputs"], recorded_training.load("lstm")
    cast = run._imported.graph.proto.node.add(name="cast", op="Cast", input=run.losses[:1])
    cast.attr["DstT"].type = DataType.Value("DT_FLOAT")
    model = run_from(run._imported.meta, run._imported.reader.path).module(names, "cast").double()
    assert model(*recorded_training.inputs("lstm", 0)).dtype == torch.float64
