"""Job files as people really save them."""

import codecs
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stepwell.errors import SettingsError
from stepwell.jobs._files import read
from stepwell.jobs._job import opened
from stepwell.jobs._record import resolved
from tests.helpers import assert_same_bits
from tests.jobs.projects import JOB, project, refusal, weights

YAML = """
# A comment, with an accent: é
steps: 1e1
model: model:build
loss: cross_entropy
data:
  function: model:points
  batch_size: 8
optimizer: {name: Adam, lr: 1e-3}
"""
JSON = """{
  // A comment
  "steps": "10", "model": {"function": "model.py:build"}, "loss": "CrossEntropyLoss",
  "data": {"function": "model:points", "batch_size": 8.0}, /* another, with a "quote" */
  "optimizer": {"name": "AdamOptimizer", "lr": " 1E-3 ",},
}"""
TEXTS = {"job.toml": JOB, "job.yml": YAML, "job.json": JSON, "JOB.TOML.txt": JOB}


def no_break(found):
    return found[0].replace(" ", "\N{NO-BREAK SPACE}")


SAVED_AS = {
    "utf-8": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "pasted": lambda text: re.sub("^ +|^\\w+ ?[=:] ", no_break, text, flags=re.M).encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return weights(project(tmp_path_factory.mktemp("clean")))


def settings(job, *overrides):
    with opened(job, overrides) as checked:
        return resolved(checked.settings)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", SAVED_AS)
def test_the_same_run(name, encoding, clean, tmp_path):
    assert_same_bits(weights(project(tmp_path, SAVED_AS[encoding](TEXTS[name]), name)), clean)


def test_windows_1252_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert settings(project(tmp_path, f"dir = 'é'\n{JOB}".encode("cp1252")))["dir"] == "é"


def test_paths_start_at_the_job_and_at_home(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    folder = project(tmp_path / "my données").parent
    (folder / "shift.txt").write_text("0")
    for job, shift, run in [
        ("~/my données/job.toml", "shift.txt", "~/run ü"),
        ("my données", "~/my données/shift.txt", "here"),
    ]:
        assert_same_bits(weights(job, f"data.arguments.shift={shift}", directory=run), clean)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["here", "my données", "run ü"]


def test_values_are_typed(tmp_path):
    overrides = [
        "steps=1e5",
        "optimizer.clip_norm=1",  # None by default
        "optimizer.betas=['0.8', 0.9]",
        "optimizer.amsgrad=yes",
        "checkpoints.keep=none",
        "model.arguments.hidden='16'",
        "model.arguments.dropout='1e-1'",
        "precision=BFloat16",
        "dir=2024",
        "hooks=[{name: stop_after, hours: '2'}]",
        "hooks.0.minutes=30",
    ]
    found = settings(project(tmp_path, YAML, "job.yaml"), *overrides)
    optimizer = dict(lr=0.001, clip_norm=1.0, betas=[0.8, 0.9], amsgrad=True)
    unset = dict(average_buffers=None, step_in_backward=None)
    expected = {
        "steps": 100_000,
        "optimizer": dict(name="Adam", groups=[], masks=[], **unset, **optimizer),
        "model": dict(function="model:build", arguments=dict(hidden=16, dropout=0.1)),
        "precision": "bfloat16",
        "dir": "2024",
        "hooks": [dict(name="StopAfter", hours=2.0, minutes=30.0)],
    }
    assert json.dumps({key: found[key] for key in expected}) == json.dumps(expected)
    assert found["checkpoints"]["keep"] is None


def test_the_resolved_settings_are_a_job_themselves(tmp_path):
    extra = ["evaluation.data.arguments.seed=2", "schedule=cosine", "evaluation.metrics=auc"]
    first = settings(project(tmp_path), *extra)
    assert settings(project(tmp_path, json.dumps(first), "again.json")) == first


def test_an_included_file_lies_beneath(tmp_path):
    project(tmp_path)
    job = project(tmp_path, "include: job.toml\noptimizer: {eps: 0.5}\nsteps: 3", "more.yaml")
    found = settings(job, "optimizer=adamw")
    assert [found["optimizer"][key] for key in ("name", "lr", "eps")] == ["AdamW", 0.001, 0.5]
    assert found["steps"] == 3


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        (
            "a.yaml",
            YAML.replace("{name: Adam, lr: 1e-3}", "\n  lr: 0,001"),
            ["optimizer.lr", "comma"],
        ),
        ("a.toml", JOB.replace("0.001", "0,001"), ["line 12", "lr = 0,001", "comma"]),
        ("a.json", JSON.replace('" 1E-3 "', "0,001"), ["line 5", "comma"]),
        ("a.yaml", YAML.replace("1e1", "'10.000'"), ["steps", "thousands"]),
        ("a.toml", JOB + "lr = 0.1", ["line 13", "lr = 0.1", "twice"]),
        ("a.yaml", YAML + "steps: 5", ["line 10", "steps: 5", "twice"]),
        ("a.json", JSON.replace('"loss"', '"steps"'), ["'steps'", "twice"]),
        ("a.toml", JOB.replace('"adam"', "adam"), ["line 11", "quotes"]),
        ("a.toml", JOB.replace('"adam"', "\u201cadam\u201d"), ["straight quotes"]),
        ("a.toml", 'dir = "C:\\Users\\me"', ["line 1", "forward slashes"]),
        ("a.yaml", "data:\n\tfiles: x", ["line 2", "tabs"]),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", ["line 1", "constructor"]),
        ("a.yaml", "# nothing", ["empty"]),
        ("a.json", "[1]", ["keys with values"]),
        ("a.ini", JOB, [".toml, .yaml or .json"]),
        ("a.toml", "include = 'a.toml'", ["included twice"]),
        ("a.toml", "#" * 2**21, ["1,048,576 bytes"]),
        ("a.json", '{"a":' * 40 + "1" + "}" * 40, ["more than 32 deep"]),
        ("a.json", "[" * 100_000, ["more than 32 deep"]),
        ("a.yaml", "a: &a [*a]", ["a.yaml"]),
        (
            "a.yaml",
            "k0: &k0 1\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(20)),
            ["100,000 values"],
        ),
        (
            "a.yaml",
            "k0: &k0 {x: 1}\n"
            + "".join(f"k{n + 1}: &k{n + 1} {{<<: [{f'*k{n},' * 9}]}}\n" for n in range(20)),
            ["100,000 values"],
        ),
        ("a.yaml", f"a: &a {'x' * 20_000}\nsteps: [{'*a,' * 900}]", ["aliases stand for more"]),
        ("a.yaml", "[" * 2**19, ["more than 32 deep"]),
        ("a.yaml", "".join(f"w{n}: {n}\n" for n in range(50_000)), ["far more entries"]),
        ("a.json", json.dumps({f"w{n}": n for n in range(50_000)}), ["w0", "Is this a job file?"]),
        ("a.json", '"' + '\\"' * 400_000, ["unterminated string"]),
        ("a.toml", "a." * 400_000 + "a = 1", ["more than 32 deep"]),
        ("a.toml", "'a'." * 200_000 + "a = 1", ["more than 32 deep"]),
        ("a.toml", "steps = 0x" + "f" * 9000, ["thousands of digits"]),
        ("a.toml", f"steps = '{'1' * 500_000}x'", ["steps: must be a whole number", "1 ... 1"]),
        ("a.toml", f"model = '{'a.' * 9000}b:c'", ["must be module:function"]),
        ("a.toml", codecs.BOM_UTF8 + "dir = 'é'".encode("cp1252"), ["damaged at byte"]),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_too_large_is_refused(name, text, parts, tmp_path):
    message = refusal(job := project(tmp_path, text, name))
    for part in [str(job), *parts]:
        assert part in message
    assert len(message) < 15_000


def test_dots_in_text_and_merged_keys_are_not_taken_for_depth(tmp_path):
    dots = "a." * 40
    for text in [f'"{dots}"', f"'{dots}'", f'"""\n\\"""{dots}"""', f"'''\n''{dots}'''"]:
        assert settings(project(tmp_path, f"dir = {text} # {dots}\n{JOB}"))["dir"].endswith(dots)
    merged = YAML.replace("{name: Adam, lr: 1e-3}", "{<<: [{name: Adam, lr: 1}], lr: 0.5}")
    assert settings(project(tmp_path, merged, "a.yaml"))["optimizer"]["lr"] == 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "cp1252"])
@pytest.mark.filterwarnings("ignore:.* is read as Windows-1252")
def test_a_short_file_is_not_misread(encoding, tmp_path):
    for text in ["dir='€5'\n ", "dir='€5'\n"]:  # detectors take the first for Chinese in UTF-16
        assert read(project(tmp_path, text.encode(encoding))) == {"dir": "€5"}


def test_all_mistakes_come_together_before_anything_is_made(tmp_path):
    text = """
        max_steps = 10
        model = "model:biuld"
        loss = "cross_entorpy"
        device = "tpu"
        hooks = [{name = "EarlyStopping", metric = "acuracy", patience = 1}]
        data = {function = "model:points", arguments = {cuont = 1}, batch_size = 0}
        optimizer = {name = "sgd", learning_rate = 0.1, momentum = -1, clip_norm = "big"}
        schedule = {name = "exponential"}
        evaluation = {data = {files = "none-*"}, metrics = "accuracy"}
    """
    job = project(tmp_path, text)
    lines = refusal(job, "checkpoints.every_steps=0", "seed=1.5").splitlines()
    for start, cause in [
        (f"{job}: max_steps", "Did you mean 'steps'?"),
        (f"{job}: model.function", "Did you mean 'build'?"),
        (f"{job}: loss", "Did you mean 'cross_entropy'?"),
        (f"{job}: device", "cannot be used"),
        (f"{job}: hooks.0.metric", "Did you mean 'accuracy'?"),
        (f"{job}: data.arguments.cuont", "Did you mean 'count'?"),
        (f"{job}: data.batch_size", ">= 1, got 0"),
        (f"{job}: optimizer.learning_rate", "Did you mean 'lr'?"),
        (f"{job}: optimizer.momentum", ">= 0, got -1"),
        (f"{job}: optimizer.clip_norm", "must be a number, got 'big'"),
        (f"{job}: schedule.decay_rate", "required"),
        (f"{job}: evaluation.data.files", f"No file matches none-* in {tmp_path}"),
        ("--set: checkpoints", "every_steps must be"),
        ("--set: seed", "whole number"),
    ]:
        assert any(line.startswith(f"  {start}") and cause in line for line in lines), start
    assert not (tmp_path / "runs").exists()


KEYS = """steps epochs seed device dir model model.arguments model.arguments.hidden loss
    loss.arguments data data.files data.features data.features.x data.transform data.inputs
    optimizer optimizer.lr optimizer.betas optimizer.groups optimizer.masks optimizer.ema_decay
    schedule schedule.schedules schedule.minimum schedule.warmup_steps evaluation evaluation.data
    evaluation.metrics evaluation.function evaluation.every_seconds checkpoints checkpoints.keep
    checkpoints.keep_best summaries warm_start hooks include"""
WORDS = ["", "join", "auc", "EarlyStopping", "model:build", "model:lower", "(", "1e999", "-1"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 2.5, 10**30, *WORDS]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["name", "match", "function", "lr", "rest"]), inner)
    ),
    max_leaves=4,
)


@given(st.lists(st.tuples(st.sampled_from(KEYS.split()), VALUES), min_size=1, max_size=3))
def test_any_value_anywhere_is_accepted_or_explained(tmp_path_factory, changes):
    job = project(tmp_path_factory.getbasetemp() / "any")
    problems = ["unchecked"]
    try:
        json.dumps(settings(job, *(f"{key}={json.dumps(value)}" for key, value in changes)))
    except SettingsError as error:
        problems = error.problems
    assert problems
    assert not any("object at 0x" in each for each in problems)
