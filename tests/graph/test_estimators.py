"""An Estimator's folder goes on training from its records, with inputs by feature name."""

import copy
import pickle
import re
import shutil

import pytest
import torch
from torch import Tensor

import stepwell as sw
from stepwell.errors import GraphError
from stepwell.formats.protos.graph import MetaGraphDef
from stepwell.formats.protos.tensor import DataType
from stepwell.graph import _shortcuts
from stepwell.graph._run import imported_graph
from tests.graph.recorded_models import ESTIMATORS, answer, assert_close, estimator
from tests.helpers import assert_same_bits

BATCH, BEFORE, AFTER = 8, 10, 30


def records(folder, features):
    return sw.data.TFRecordDataset(folder / "records", batch_size=BATCH, features=features)


def whole_variables(run):
    """The variables as the checkpoint has them, each partitioned one in one piece."""
    parts = {}
    for name, (key, _) in imported_graph(run).restorer.entries.items():
        if name in run.variables:
            parts.setdefault(key, []).append(run.variables[name].detach())
    return {key: torch.cat(each) if each[1:] else each[0] for key, each in parts.items()}


def edited(case, tmp_path, change):
    """A copy of a case's folder, in which `change` has had each node of the graph."""
    folder = shutil.copytree(estimator(case), tmp_path / "model")
    (path,) = folder.glob("*.meta")
    meta = MetaGraphDef.FromString(path.read_bytes())
    for node in meta.graph_def.node:
        change(node)
    path.write_bytes(meta.SerializeToString())
    return folder


@pytest.mark.parametrize("case", ESTIMATORS)
def test_it_follows_estimator_train(case):
    folder = estimator(case)
    run = sw.graph.import_run(folder)
    model, losses = run.module(run.features, run.losses), []
    with sw.Session(
        model=model,
        optimizer=run.optimizers(),
        data=records(folder, run.features),
        init=lambda: run,
        max_steps=BEFORE + AFTER,
    ) as session:
        for batch in session:
            session.minimize(loss := model(**batch))
            losses.append(loss.detach())
    wanted = answer(folder)
    torch.testing.assert_close(torch.stack(losses), wanted.pop("losses"), rtol=1e-4, atol=1e-5)
    found = {k: v for k, v in whole_variables(run).items() if not k.startswith("training/")}
    assert_close(found, {key: wanted[key] for key in found}, 1e-4)
    assert found["global_step"] == BEFORE + AFTER


def test_a_checkpoint_with_the_slots_of_partitioned_variables_is_not_taken_for_damaged(tmp_path):
    folder = shutil.copytree(estimator("1/linear"), tmp_path / "model")
    for path in list(folder.glob("model.ckpt-10.*")):
        shutil.copy(path, str(path).replace("ckpt-10", "ckpt-0"))
    assert "ckpt-10" in repr(sw.graph.import_run(folder))


@pytest.fixture(scope="module")
def combined():
    run = sw.graph.import_run(folder := estimator("1/combined"))
    batch = next(iter(records(folder, run.features)))
    return run, run.module(run.features, run.losses), batch, answer(folder)["losses"][0]


def test_features_are_read_as_the_graph_parsed_them(combined):
    features = combined[0].features
    assert features["age"] == sw.data.FixedLen(torch.float32, [1], default=[0.5])
    assert features["clicked"] == sw.data.FixedLen(torch.int64, [1])
    assert features["city"] == sw.data.VarLen(bytes)


def test_features_may_come_in_any_usual_form(combined):
    run, model, batch, loss = combined
    inferred = next(iter(records(estimator("1/combined"), list(run.features))))
    lists = {name: each.tolist() for name, each in batch.items()}
    text = lists | {"city": [[word.decode() for word in row] for row in lists["city"]]}
    flat = lists | {"user": [row[0] for row in lists["user"]], "clicked": batch["clicked"][:, 0]}
    for given in (batch, inferred, lists, text, flat):
        torch.testing.assert_close(model(**given), loss)
    torch.testing.assert_close(model(*(batch[name] for name in run.features)), loss)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"city": torch.zeros(BATCH, 1)}, TypeError, "'city' must be strings"),
        ({"clicked": torch.full([BATCH, 1], 0.5)}, ValueError, "'clicked' has values that are not"),
        ({"clicked": [[]] * BATCH}, ValueError, "'clicked' has 0 values in example 0"),
        ({"place": torch.zeros(BATCH, 3)}, ValueError, r"'place' has 3 values .* shape \[2\]"),
        ({"age": torch.zeros(3)}, ValueError, "equally many examples"),
        ({"age": None}, TypeError, "'age' is missing"),
        ({"aeg": 1}, TypeError, "'aeg' is unknown"),
    ],
)
def test_a_wrong_feature_is_named(combined, change, error, message):
    _, model, batch, _ = combined
    with pytest.raises(error, match=message):
        model(**batch | change)


def test_the_batch_size_is_free_unless_the_graph_has_it_built_in(combined):
    _, model, batch, _ = combined
    with pytest.raises(ValueError, match=r"has 3 examples.* batch_size=8 and drop_last=True"):
        model(**{name: each.tolist()[:3] for name, each in batch.items()})
    run = sw.graph.import_run(folder := estimator("1/linear"))
    model = run.module(run.features, run.losses)
    halves = iter(sw.data.TFRecordDataset(folder / "records", batch_size=4, features=run.features))
    total = model(**next(halves)) + model(**next(halves))
    torch.testing.assert_close(total, answer(folder)["losses"][0])


@pytest.mark.parametrize("case", ["1/combined", "1/parsed_late", "2/one_shot"])
def test_the_shortcuts_for_feature_columns_change_no_bit(case, monkeypatch):
    run = sw.graph.import_run(folder := estimator(case))
    batch, short = next(iter(records(folder, run.features))), run.module(run.features, run.losses)
    monkeypatch.setattr(_shortcuts, "_SHORTCUTS", [])
    long = run.module(run.features, run.losses)
    run.optimizers()  # which ask for sparse gradients
    found, wanted = (
        [loss := each(**batch), *torch.autograd.grad(loss, list(short.parameters()))]
        for each in (short, long)
    )
    assert_same_bits(list(map(Tensor.to_dense, found)), list(map(Tensor.to_dense, wanted)))
    for ours, theirs in zip(found, wanted, strict=True):  # FTRL moves any row that is named
        assert not ours.is_sparse or ours.coalesce().indices().equal(theirs.coalesce().indices())
    fewer, more = (len(next(iter(each._programs.values()))._functions) for each in (short, long))
    assert fewer < more - 150


def test_a_prediction_needs_no_label_and_a_loss_does(combined):
    run, _, batch, _ = combined
    given = {name: value for name, value in batch.items() if name != "clicked"}
    assert "count" in given  # which is also the name of a node of the pipeline
    assert run.module(list(given), "head/predictions/probabilities")(**given).shape == (BATCH, 2)
    with pytest.raises(GraphError, match="need the features 'clicked'"):
        run.module(list(given), run.losses)
    with pytest.raises(GraphError, match=r"no feature or node 'ctiy'. Did you mean 'city'"):
        run.module(["ctiy"], run.losses)


@pytest.mark.parametrize("case", ["1/linear", "1/one_shot"])
def test_a_module_can_be_copied_pickled_and_converted(case):
    run = sw.graph.import_run(folder := estimator(case))
    model, loss = run.module(run.features, run.losses), answer(folder)["losses"][0]
    batch = next(iter(records(folder, run.features)))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(**batch), loss)
    torch.testing.assert_close(copy.deepcopy(model).double()(**batch).float(), loss)


def test_a_pipeline_that_is_cut_by_hand_lists_every_tensor(tmp_path):
    def filter_records(node):
        node.op = node.op.replace("PrefetchDataset", "FilterDataset")

    run = sw.graph.import_run(edited("1/combined", tmp_path, filter_records))
    with pytest.raises(GraphError, match="filters the records"):
        run.features  # noqa: B018
    with pytest.raises(GraphError) as caught:
        run.module([], run.losses)
    cuts = re.findall(r"'(.*?)'", str(caught.value))
    assert len(cuts) > 20
    assert run.module(cuts, run.losses).inputs == tuple(cuts)


def test_a_default_of_the_wrong_type_is_a_graph_error(tmp_path):
    def retype(node):
        if node.op == "ParseExample":
            types = node.attr["Tdense"].list.type
            types[:] = [DataType.Value("DT_INT64")] * len(types)

    with pytest.raises(GraphError, match="feature 'age' is damaged"):
        sw.graph.import_run(edited("1/parsed_late", tmp_path, retype)).features  # noqa: B018


def test_the_error_for_an_iterator_offers_the_features(combined):
    with pytest.raises(GraphError, match=r"Give run\.features as the inputs"):
        combined[0].module([], combined[0].losses)


class TestVocabularyFiles:
    @pytest.fixture
    def folder(self, tmp_path):
        """The graph names a file that exists, outside the model's folder."""

        def redirect(node):
            if node.name.endswith("asset_path"):
                node.attr["value"].tensor.string_val[:] = [bytes(tmp_path / "cities.txt")]

        folder = edited("1/linear", tmp_path, redirect)
        (folder / "assets" / "cities.txt").rename(tmp_path / "cities.txt")
        return folder

    def first_loss(self, folder, **options):
        run = sw.graph.import_run(folder, **options)
        return run.module(run.features, run.losses)(**next(iter(records(folder, run.features))))

    def test_the_stored_path_is_never_followed(self, folder):
        with pytest.raises(GraphError, match=r"'cities.txt'.*put it in .*assets, or name it"):
            self.first_loss(folder)

    def test_nor_is_a_link_out_of_the_folder(self, folder):
        (folder / "assets" / "cities.txt").symlink_to(folder.parent / "cities.txt")
        with pytest.raises(GraphError, match="leaves the model's folder"):
            self.first_loss(folder)

    def test_the_user_may_name_it(self, folder):
        file, wanted = folder.parent / "cities.txt", answer(folder)["losses"][0]
        renamed = folder.parent / "saved on Windows.txt"
        renamed.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
        for assets in (file, str(file.parent), [file], {"cities.txt": renamed}):
            torch.testing.assert_close(self.first_loss(folder, assets=assets), wanted)
        renamed.write_bytes(b"\xef\xbb\xbf" + file.read_bytes())
        with pytest.warns(UserWarning, match="starts with a byte-order mark"):
            self.first_loss(folder, assets={"cities.txt": renamed})
        with pytest.raises(FileNotFoundError, match=r"assets names .*towns"):
            sw.graph.import_run(folder, assets=folder / "towns")

    @pytest.mark.parametrize(
        ("text", "message"),
        [("a\nb\n", "has 2 lines, and 5"), ("a\nb\na\nc\nd\n", "b'a' has two different values")],
    )
    def test_a_wrong_file_is_refused(self, folder, text, message):
        (folder / "assets" / "cities.txt").write_text(text)
        with pytest.raises(GraphError, match=message):
            self.first_loss(folder)
