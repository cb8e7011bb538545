import json
import re
import shlex
import shutil

import pytest
from click.testing import CliRunner

import stepwell as sw
from stepwell.cli import main
from stepwell.jobs import digits
from tests.helpers import run_python


def test_the_digits_job_reaches_97_percent_and_resumes(tmp_path):
    command = ["train", "--json", "--dir", str(tmp_path / "a run")]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    printed = json.loads(result.stdout)
    assert printed["step"] == 600
    assert printed["metrics"]["accuracy"] >= 0.97
    assert json.loads((tmp_path / "a run" / "result.json").read_text()) == printed

    shutil.rmtree(sw.latest_checkpoint(tmp_path / "a run"))  # as if killed before the last save
    resumed = CliRunner().invoke(main, command)
    assert resumed.stderr.startswith("Resuming from")
    assert json.loads(resumed.stdout) == printed


@pytest.mark.parametrize("words", [[], ["--dir", "my runs/a"]], ids=["unsaved", "saved"])
def test_the_digits_job_ends_with_commands_that_keep_resume_and_plot(words, tmp_path, monkeypatch):
    def run(*words):
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, result.output
        return result

    monkeypatch.chdir(tmp_path)
    advice = run("train", *words, "--set", "steps=50").stderr
    commands = {
        aim: shlex.split(line) for aim, line in re.findall(r"  (\w+).*: +stepwell (.*)", advice)
    }
    if not words:
        assert list(tmp_path.iterdir()) == []
        run(*commands["Keep"], "--set", "steps=50")
    assert "Resuming from" in run(*commands["Resume"], "--set", "steps=75").stderr
    assert "eval/accuracy" in json.loads(run(*commands["Plot"], "--json").stdout)["tags"]
    rows = sw.summary.read_scalars(commands["Plot"][-1])
    assert [row.step for row in rows if row.tag == "eval/accuracy"] == [25, 50, 75]


def test_no_held_out_image_is_trained_on():
    training, held_out = ({x.numpy().tobytes() for x, _ in digits.images(h)} for h in (0, 1))
    assert (len(training), len(held_out), len(training & held_out)) == (1438, 359, 0)


def test_a_folder_that_cannot_be_made_is_one_message(tmp_path):
    (tmp_path / "file").touch()
    result = CliRunner().invoke(main, ["train", "--dir", str(tmp_path / "file" / "run")])
    assert result.exit_code == 1
    assert result.stderr.startswith("Error:")
    assert f"A file is in the way: {str(tmp_path / 'file')!r}" in result.stderr


def test_help_does_not_import_torch():
    code = """
        import sys
        from stepwell.cli import main
        for command in [], *([name] for name in main.commands):
            main([*command, "--help"], standalone_mode=False)
        print(sorted({"torch", "numpy", "tqdm"} & sys.modules.keys()))
    """
    assert run_python(code).endswith("[]")
