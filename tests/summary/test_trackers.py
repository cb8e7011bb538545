"""Images, and the writers for MLflow and Weights & Biases with their real packages, offline."""

import io
import json
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import stepwell as sw
from stepwell.summary import EventWriter, MLflowWriter, WandbWriter
from tests.jobs import projects
from tests.session import runs
from tests.summary import reading


class CrashError(Exception):
    pass


def train(folder, writer, crash_at=None, **options):
    summaries = sw.hooks.Summaries(every_steps=1, writers=[writer], **options)

    def inside(session):
        if session.step == 1:
            summaries.image("sample", torch.ones(3, 2, 2))
        if session.step == crash_at:
            raise CrashError

    return runs.classifier(folder, hooks=[summaries], inside=inside, max_steps=8, save_steps=3)


def train_through_crashes(folder, make_writer, **options):
    """The first comes before any checkpoint, and the second two steps after one."""
    writers = [make_writer() for _ in range(3)]
    for writer, step in zip(writers, (2, 5), strict=False):
        with pytest.raises(CrashError):
            train(folder, writer, step, **options)
    train(folder, writers[-1], **options)
    (run_id,) = {writer.run_id for writer in writers}
    return run_id


def losses(folder):
    return [(row.step, row.value) for row in sw.summary.read_scalars(folder) if row.tag == "loss"]


@pytest.fixture
def mlflow_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="mlflow|pydantic")
        warnings.filterwarnings("ignore", category=FutureWarning)
        import mlflow

        yield mlflow.MlflowClient((tmp_path / "mlruns").as_uri())


def test_mlflow_gets_one_run_with_each_value_once(tmp_path, mlflow_store):
    def make():
        return MLflowWriter("trial", tracking_uri=mlflow_store.tracking_uri, params={"lr": 0.01})

    run_id = train_through_crashes(tmp_path / "first", make)
    (run,) = mlflow_store.search_runs([mlflow_store.get_experiment_by_name("trial").experiment_id])
    assert (run.info.run_id, run.info.run_name, run.info.status) == (run_id, "first", "FINISHED")
    assert run.data.params == {"lr": "0.01"}
    history = [
        (m.step, np.float32(m.value)) for m in mlflow_store.get_metric_history(run_id, "loss")
    ]
    assert history == losses(tmp_path / "first")
    assert any("sample" in each.path for each in mlflow_store.list_artifacts(run_id, "images"))
    with pytest.raises(CrashError):
        train(tmp_path / "second", other := make(), crash_at=1)
    assert other.run_id != run_id
    assert mlflow_store.get_run(other.run_id).info.status == "KILLED"


def test_a_tracker_that_fails_costs_a_warning(tmp_path, mlflow_store, monkeypatch):
    import mlflow

    def refuse(*_, **__):
        raise mlflow.MlflowException("the server is down")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", refuse)
    with pytest.warns(RuntimeWarning, match="MLflowWriter could not write.*server is down"):
        done = train(tmp_path / "run", MLflowWriter(tracking_uri=mlflow_store.tracking_uri))
    assert done["counts"][0] == 8


def test_a_job_names_its_tracker(tmp_path, mlflow_store):
    job = projects.project(tmp_path / "job")
    projects.train(job, f"summaries.mlflow.tracking_uri={mlflow_store.tracking_uri}")
    run_id = json.loads((tmp_path / "job/runs/job/mlflow-run.json").read_text())["id"]
    assert "loss" in mlflow_store.get_run(run_id).data.metrics
    assert "summaries.mlflow" in projects.refusal(job, "summaries.mlflow.experimnet=a")


def test_wandb_gets_one_run_whose_curves_go_by_the_step(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row: (logged.append(row), log(run, row)))
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)

    def make():
        return WandbWriter("trial", mode="offline", settings=settings)

    try:
        run_id = train_through_crashes(tmp_path / "run", make, histograms_every_steps=8)
    finally:
        wandb.teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{run_id}.wandb"}
    assert any(b"global_step" in file.read_bytes() for file in files)
    curve = {row["global_step"]: np.float32(row["loss"]) for row in logged if "loss" in row}
    assert list(curve.items()) == losses(tmp_path / "run")
    kinds = {type(value) for row in logged for value in row.values()}
    assert {wandb.Image, wandb.Histogram} <= kinds


def test_a_missing_tracker_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match="WandbWriter needs a package: pip install wandb"):
        WandbWriter()


RED = [255, 0, 0]


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (torch.tensor([[0.5, 2, torch.nan]]), [[[128] * 3, [255] * 3, [0] * 3]]),
        (torch.tensor(RED).view(3, 1, 1).expand(3, 2, 2).bfloat16() / 255, [[RED] * 2] * 2),
        (np.array([[RED] * 2] * 2, np.uint8), [[RED] * 2] * 2),
        (torch.tensor(RED).view(1, 3, 1, 1).expand(3, 3, 1, 1), [[RED, RED], [RED, [0] * 3]]),
    ],
)
def test_tensorboard_shows_an_image(tmp_path, image, expected):
    with EventWriter(tmp_path) as writer:
        writer.image("sample", image, 3)
        with pytest.raises(ValueError, match=r"1, 3 or 4 channels.*got shape \[2, 5, 5\]"):
            writer.image("sample", torch.ones(2, 5, 5), 4)
    (shown,) = reading.accumulated(tmp_path).Images("sample")
    pixels = np.array(Image.open(io.BytesIO(shown.encoded_image_string)))
    assert (shown.step, shown.height, shown.width) == (3, *pixels.shape[:2])
    assert pixels.tolist() == expected
