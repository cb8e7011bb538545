import json
import os
import runpy
import shutil

import pytest
from safetensors.torch import load_file

import stepwell as sw
from stepwell import _filesystem as fs
from stepwell import storage
from stepwell.jobs import _evaluation
from stepwell.jobs._job import opened
from stepwell.jobs._run import Run
from stepwell.jobs._source import Source
from tests.cli.commands import RUN, TYPED, printed, refusal, sets, snapshot, stepwell

FORMATS = pytest.mark.parametrize("format", ["stepwell", "tensorflow"])


def logged(step):
    rows = [row for row in sw.summary.read_scalars(RUN) if row.step == step]
    found = {row.tag[5:]: row.value for row in rows if row.tag.startswith("eval/")}
    return pytest.approx(found, rel=1e-7)  # event files hold float32


@FORMATS
@pytest.mark.parametrize(
    "overrides",
    [
        ["model.arguments={width: 5, gain: 3}", "evaluation.averaged=false"],
        ["model.arguments={half: true, tied: true}"],
        ["data.transform=model:noisy", "precision=bfloat16", "evaluation.batches=3"],
        ["optimizer.groups=[{match: ^first, frozen: true}]", "schedule=cosine", "steps=5"],
        ["steps=0"],
    ],
)
def test_a_run_gives_the_figures_that_training_reported(job, format, overrides):
    trained = printed("train", TYPED, *sets(f"checkpoints.format={format}", *overrides))
    before = snapshot(job.parent / "runs")
    for path in (RUN, TYPED, job.parent, sw.latest_checkpoint(RUN)):
        found = printed("evaluate", path)
        assert {name: found[name] for name in trained} == trained
    assert snapshot(job.parent / "runs") == before


@FORMATS
def test_best_and_raw_choose_the_weights_to_evaluate_and_to_export(job, format):
    worst = sets("checkpoints.keep_best=loss", "checkpoints.best_is=max")
    arguments = sets(f"checkpoints.format={format}", "model.arguments.tied=true")
    printed("train", TYPED, *worst, *arguments)
    best = printed("evaluate", RUN, "--best")
    assert (best["step"], best["averaged"], best["metrics"]) == (4, True, logged(4))
    raw = printed("train", TYPED, "--dir", "raw", *arguments, *sets("evaluation.averaged=false"))
    assert printed("evaluate", RUN, "--raw")["metrics"] == raw["metrics"] != logged(12)

    model = runpy.run_path(str(job.with_name("model.py")))["Net"](tied=True)
    for run, flags in [(RUN, []), (RUN, ["--raw"]), (RUN, ["--best"]), ("raw", ["--averaged"])]:
        done = printed("export", run, "~/poids à moi/", "--force", *flags)
        evaluated = printed("evaluate", run, *flags)
        assert (done["step"], done["averaged"]) == (evaluated["step"], evaluated["averaged"])
        model.load_state_dict(load_file(done["target"]))
        again = printed("evaluate", done["target"], "--job", TYPED, *arguments)
        assert again["metrics"] == evaluated["metrics"]


def test_an_edited_job_is_used_only_when_asked_for(job):
    trained = printed("train", TYPED)
    job.write_text(job.read_text().replace('["accuracy"]', '["auc"]'))
    result = stepwell("evaluate", TYPED, "--json")
    assert json.loads(result.stdout)["metrics"] == trained["metrics"]
    assert "--job takes the file's" in result.stderr
    assert "auc" in printed("evaluate", RUN, "--job", TYPED)["metrics"]
    other = printed("evaluate", RUN, "--set", "evaluation.data.arguments.seed=3")
    assert other["metrics"]["loss"] != trained["metrics"]["loss"]


def test_a_run_that_moved_with_its_job_or_without(job):
    trained = printed("train", TYPED)
    moved = job.parent.rename(job.parent.with_name("moved"))
    assert printed("evaluate", moved / "runs" / "job")["metrics"] == trained["metrics"]
    shutil.copytree(moved / "runs" / "job", "alone")
    assert "--job" in refusal("evaluate", "alone")
    assert printed("evaluate", "alone", "--job", moved)["metrics"] == trained["metrics"]


def test_tensorflows_own_checkpoint_is_ported_onto_a_job(job):
    trained = printed("train", TYPED, "--set", "evaluation.averaged=false")
    with opened(job) as checked:
        model = Run(checked).model
    sw.init_from_checkpoint(RUN, model)
    sw.porting.save("old/model.ckpt", model)
    assert "--job" in refusal("evaluate", "old")
    assert printed("evaluate", "old", "--job", TYPED)["metrics"] == trained["metrics"]
    assert "stepwell convert" in refusal("export", "old", "out.safetensors")


def test_mistakes_are_one_message(job):
    assert "Train it first" in refusal("evaluate", TYPED)
    assert "does not exist" in refusal("evaluate", "nowhere")
    assert "No checkpoint came" in refusal("evaluate", TYPED, "--follow", "--timeout", 0)
    assert "--follow" in refusal("evaluate", TYPED, "--timeout", 1)
    assert "--follow" in refusal("evaluate", TYPED, "--best", "--follow")
    printed("train", TYPED, *sets("optimizer.ema_decay=null"))
    for command in (["evaluate", RUN], ["export", RUN, "out.safetensors"]):
        assert "checkpoints.keep_best" in refusal(*command, "--best")
        assert "optimizer.ema_decay" in refusal(*command, "--averaged")
    assert "has shape [8, 3]" in refusal("evaluate", RUN, "--set", "model.arguments.width=9")
    assert "[evaluation]" in refusal("evaluate", RUN, "--set", "evaluation=null")
    assert ".safetensors" in refusal("export", RUN, "model.pt")
    assert os.listdir() == []
    printed("export", TYPED, "out.safetensors")
    assert "--force" in refusal("export", TYPED, "out.safetensors")


def test_a_run_that_is_locked_and_unfinished_is_followed_until_the_timeout(job):
    trained = printed("train", TYPED)
    folder = job.parent / "runs" / "job"
    (folder / "result.json").unlink()
    lock = storage.lock(folder / fs.LOCK)
    try:
        found = printed("evaluate", RUN, "--follow", "--timeout", 0)
    finally:
        storage.unlock(lock)
    assert (found["metrics"], found["finished"]) == (trained["metrics"], False)


@FORMATS
@pytest.mark.filterwarnings("ignore:.*batch-norm statistics")
def test_following_sees_each_checkpoint_of_a_run_that_is_taken_further(job, format):
    overrides = [f"checkpoints.format={format}", "checkpoints.background=false"]
    printed("train", TYPED, *sets(*overrides, "steps=2"))
    source, seen = Source(str(job.parent / "runs" / "job")), []
    checkpoints = _evaluation.followed(source, 30)

    class Follower(sw.Hook):
        def before_step(self, session):
            assert not _evaluation.is_finished(source)
            if session.step in (4, 8):
                seen.append(next(checkpoints))

    with opened(job, overrides) as checked:
        checked.hooks.append(Follower)
        Run(checked).train(checked.directory)
    seen += checkpoints
    options = dict(job=None, overrides=[], averaged=None)
    results = list(_evaluation.evaluations(source, iter(seen), **options))
    assert [(each.step, each.metrics) for each in results] == [(n, logged(n)) for n in (4, 8, 12)]
    assert printed("evaluate", TYPED, "--follow")["finished"] is True
