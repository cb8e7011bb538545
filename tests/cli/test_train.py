import json
import shutil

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
        print(sorted({"torch", "numpy"} & sys.modules.keys()))
    """
    assert run_python(code).endswith("[]")
