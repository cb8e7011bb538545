import shutil

import pytest
import torch
from torch import nn

import stepwell as sw
from stepwell import optim, porting
from stepwell.checkpoint._tensorflow import write_checkpoint
from stepwell.errors import CheckpointError
from tests.checkpoint.runs import described, flip, save
from tests.helpers import assert_same_bits
from tests.porting.cases import FOLDER, Cnn, cnn_optimizer

CNN = FOLDER / "cnn"


def written(folder, shapes):
    write_checkpoint(folder / "model", {n: torch.rand(shape) for n, shape in shapes.items()})
    return folder


def mlp(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


def numbered(stem, count):
    return [stem, *(f"{stem}_{n}" for n in range(1, count))]


@pytest.mark.parametrize(
    ("ours", "kernels", "biases"),
    [
        (["b", "a"], ["b/W", "a/weights"], ["b/b", "a/biases"]),
        (["fc2", "fc1"], ["W_fc2", "W_fc1"], ["b_fc2", "b_fc1"]),
        (["fc2", "fc1"], ["net/FC_2/w", "net/FC_1/w"], ["net/FC_2/b", "net/FC_1/b"]),
        (["0", "1"], ["w1", "w2"], ["b1", "b2"]),
        (["x", "y"], ["Variable", "Variable_2"], ["Variable_1", "Variable_3"]),
        *(
            (ours, *([f"{s}/{leaf}{end}" for s in scopes] for leaf in ("kernel", "bias")))
            for ours, scopes, end in [
                (list("abcdefghijkl"), numbered("dense", 12), ""),
                (["dense1", "dense2"], numbered("dense", 2), ""),
                (
                    ["x", "y"],
                    ["layer_with_weights-2", "layer_with_weights-10"],
                    "/.ATTRIBUTES/VARIABLE_VALUE",
                ),
            ]
        ),
    ],
)
def test_names_are_guessed(tmp_path, ours, kernels, biases):
    shapes = dict.fromkeys(kernels, (2, 2)) | dict.fromkeys(biases, (2,))
    model = mlp(*ours)
    report = porting.load(written(tmp_path, shapes), model)
    assert [report.matched[f"{name}.weight"] for name in ours] == kernels
    assert [report.matched[f"{name}.bias"] for name in ours] == biases
    assert_same_bits(model[ours[0]].weight.detach(), sw.load_variable(tmp_path, kernels[0]).T)
    assert (report.step, report.resumes) == (None, False)


@pytest.mark.parametrize("scopes", [["actor", "critic"], numbered("dense", 3), ["a1", "a_1"]])
def test_rivals_are_not_chosen_between(tmp_path, scopes):
    shapes = {f"{s}/kernel": (2, 2) for s in scopes} | {f"{s}/bias": (2,) for s in scopes}
    model = mlp("x", "y")
    with pytest.raises(CheckpointError, match=f"x.weight has no certain match.*{scopes[1]}/kernel"):
        porting.load(written(tmp_path, shapes), model)
    report = porting.load(tmp_path, model, assignment_map={scopes[1]: "x"}, partial=True)
    assert report.matched["x.bias"] == f"{scopes[1]}/bias"
    assert list(report.missing) == ([] if len(scopes) == 2 else ["y.weight", "y.bias"])


def test_a_bias_goes_where_its_kernel_was_sent(tmp_path):
    shapes = {f"{s}/kernel": (2, 2) for s in numbered("dense", 2)}
    path = written(tmp_path, shapes | {f"{s}/bias": (2,) for s in numbered("dense", 2)})
    names = {"dense_1/kernel": "x.weight", "dense/kernel": "y.weight"}
    assert (
        porting.load(path, mlp("x", "y"), assignment_map=names).matched["x.bias"] == "dense_1/bias"
    )
    report = porting.load(path, nn.ModuleDict(dict(dense=nn.Linear(2, 2, bias=False))))
    assert "loaded without dense/bias" in str(report)


def test_a_norm_goes_with_the_layer_whose_scope_it_is_in(tmp_path):
    shapes = {f"{s}/weights": (2, 2) for s in ("stem", "block")}
    shapes |= {f"{s}/LayerNorm/{n}": (2,) for s in ("stem", "block") for n in ("gamma", "beta")}
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("stem", "block")})
    model.update(dict(first=nn.LayerNorm(2), second=nn.LayerNorm(2)))
    report = porting.load(written(tmp_path, shapes), model)
    assert report.matched["first.weight"] == "stem/LayerNorm/gamma"


def test_tied_weights_are_one_variable(tmp_path):
    model = nn.ModuleDict(dict(head=nn.Linear(3, 3), words=nn.Embedding(3, 3)))
    model.head.weight = model.words.weight
    porting.load(written(tmp_path, {"bert/word_embeddings": (3, 3), "output_bias": (3,)}), model)
    assert_same_bits(model.head.weight.detach(), sw.load_variable(tmp_path, "bert/word_embeddings"))


def test_a_new_head_needs_partial_and_an_error_changes_nothing():
    model = Cnn(classes=5)
    optimizer = cnn_optimizer(model)
    before = described([model.state_dict(), optimizer.state_dict()])
    with pytest.raises(CheckpointError, match=r"(?s)head.weight is not in.*partial=True"):
        porting.load(CNN, model, optimizer)
    with pytest.raises(CheckpointError, match=r"\[48, 3\] in the checkpoint, but \[48, 5\]"):
        porting.load(CNN, model, optimizer, assignment_map={"dense_1": "head"})
    assert described([model.state_dict(), optimizer.state_dict()]) == before
    report = porting.load(CNN, model, optimizer, partial=True)
    assert list(report.missing) == ["head.weight", "head.bias"]
    assert {"dense_1/kernel", "dense_1/kernel/Adam"} < set(report.left_over)
    assert model.head.weight not in optimizer.state
    assert model.norm.num_batches_tracked == 50


def test_damage_in_a_slot_changes_nothing(tmp_path):
    for file in FOLDER.glob("cnn.*"):
        shutil.copy(file, tmp_path)
    flip(tmp_path / "cnn.data-00000-of-00001", -20)
    before = described((model := Cnn()).state_dict())
    with pytest.raises(CheckpointError, match="damaged"):
        porting.load(tmp_path / "cnn", model, cnn_optimizer(model))
    assert described(model.state_dict()) == before


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (optim.Adagrad, CheckpointError, "needs the slots Adagrad, but the variables have Adam"),
        (torch.optim.Rprop, ValueError, "no optimizer like Rprop"),
        (lambda params: optim.Adagrad(params, row_wise=True), ValueError, "no row-wise sums"),
        (lambda _: optim.Adam(Cnn().parameters()), CheckpointError, "none of the loaded"),
        (lambda _: {"dense": "hidden"}, TypeError, "must be a torch.optim.Optimizer"),
    ],
)
def test_a_wrong_optimizer(make, error, message):
    before = described((model := Cnn()).state_dict())
    with pytest.raises(error, match=message):
        porting.load(CNN, model, make(model.parameters()))
    assert described(model.state_dict()) == before


def test_centring_that_differs_is_not_taken_for_momentum():
    layer = nn.Linear(3, 3)
    with pytest.raises(CheckpointError, match="RMSProp_2"):
        porting.load(
            FOLDER / "optimizers",
            layer,
            optim.RMSprop(layer.parameters()),
            assignment_map={"centered": ""},
        )


def test_notes_on_the_optimizer():
    model = Cnn()
    report = porting.load(CNN, model, torch.optim.Adam(model.parameters(), betas=(0.5, 0.999)))
    for words in ['convention="tensorflow"', "with ema_decay", "do not come from betas"]:
        assert words in str(report)


@pytest.mark.parametrize(("updates", "step"), [(0, 9), (7, 1000), (5000, 9000), (10**6, 10**6)])
def test_adams_count_is_not_always_the_step(tmp_path, updates, step):
    values = {name: torch.ones(2) for name in ("v", "v/Adam", "v/Adam_1")}
    for name, beta in dict(beta1_power=0.9, beta2_power=0.999).items():
        values[name] = torch.tensor(beta).double().pow(updates + 1).float()
    write_checkpoint(tmp_path / "model", values | {"global_step": torch.tensor(step)})
    param = nn.Parameter(torch.zeros(2))
    optimizer = optim.Adam([param], lambda step: 1 / (step + 1))
    porting.load(tmp_path, {"v": param}, optimizer)
    assert optimizer.state[param]["step"] == updates
    assert optimizer.param_groups[0]["lr"] == 1 / (step + 1)


def test_init_from_checkpoint_converts_modules_and_copies_tensors():
    model, ported, bare, saved = Cnn(), Cnn(), torch.empty(48, 48), sw.load_checkpoint(CNN)
    porting.load(CNN, ported)
    report = sw.init_from_checkpoint(CNN, model)
    assert described(model.state_dict()) == described(ported.state_dict())
    assert (report.step, report.skipped) == (50, {})
    report = sw.init_from_checkpoint(CNN, model, {"dense_1/": "head"}, averaged=True)
    assert_same_bits(model.head.weight.detach(), saved["dense_1/kernel/ExponentialMovingAverage"].T)
    assert report.skipped["hidden.bias"] == "hidden.bias is not in assignment_map"
    sw.init_from_checkpoint(CNN, {"dense/kernel/Adam": bare, "dense_1": model.head})
    assert_same_bits(bare, saved["dense/kernel/Adam"])
    assert_same_bits(model.head.weight.detach(), saved["dense_1/kernel"].T)
    with pytest.raises(CheckpointError, match="no scope 'dens'"):
        sw.init_from_checkpoint(CNN, model, {"dens": "head"})


def test_a_vocabulary_moves_slots_and_averages_with_their_rows(tmp_path):
    old = torch.tensor([[1.0], [2.0]])
    values = {"e": old, "e/Adagrad": old * 10, "e/ExponentialMovingAverage": old * 100}
    write_checkpoint(tmp_path / "model", values)
    table = nn.Embedding(3, 1)
    optimizer = optim.Adagrad(table.parameters(), initial_accumulator_value=0.5, ema_decay=0.9)
    info = porting.VocabInfo(["b", "new", "a"], 3, 0, ["a", "b"], backup_initializer=torch.ones)
    porting.load(tmp_path, table, optimizer, vocabularies={"weight": info})
    assert table.weight.flatten().tolist() == [2, 1, 1]
    assert optimizer.state[table.weight]["sum"].flatten().tolist() == [20, 0.5, 10]
    with optimizer.averaged():
        assert table.weight.flatten().tolist() == [200, 1, 100]


def test_what_cannot_be_loaded_or_saved(tmp_path):
    with pytest.raises(CheckpointError, match="stepwell's own"):
        porting.load(save(tmp_path / "own", 1), Cnn())
    with pytest.raises(ValueError, match="Call the model once"):
        porting.load(CNN, nn.LazyLinear(3))
    with pytest.raises(CheckpointError, match="meta device"):
        porting.load(CNN, Cnn().to("meta"))
    with pytest.raises(ValueError, match="prefix must begin the files' names"):
        porting.save(tmp_path, Cnn())
    norm = nn.BatchNorm2d(4)
    nn.init.normal_(norm.weight)
    with pytest.raises(CheckpointError, match="has no gamma to go to"):
        porting.save(tmp_path / "x", norm, like=FOLDER / "layers", assignment_map={"no_gamma": ""})
    with pytest.raises(ValueError, match="Two variables would be named 'a/kernel'"):
        porting.save(tmp_path / "x", mlp("a", "b"), assignment_map={"a": "b"})
    assert not list(tmp_path.glob("x*"))


def test_a_momentum_that_is_tensorflows_decay_gets_a_note():
    model = Cnn()
    (layer,) = (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d))
    layer.momentum = 0.99
    assert "so that is momentum=0.01" in str(porting.load(CNN, model))
    layer.momentum = 0.01
    assert "momentum" not in str(porting.load(CNN, model))
