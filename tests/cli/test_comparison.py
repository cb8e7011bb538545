import json

from click.testing import CliRunner

from stepwell.cli import main
from tests.jobs import projects
from tests.session import runs


def test_several_runs_are_one_table_of_what_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = projects.project(tmp_path)
    slow = projects.train(job, directory="slow")[0]["metrics"]["loss"]
    fast = projects.train(job, "optimizer.lr=0.1", "steps=6", directory="fast")[0]["metrics"][
        "loss"
    ]
    own = runs.classifier("own", max_steps=2)["losses"]["loss"]

    result = CliRunner().invoke(main, ["inspect", "slow", "fast", "own"])
    assert [line.split()[:5] for line in result.stdout.splitlines()] == [
        ["run", "optimizer.lr", "steps", "step", "loss"],
        ["slow", "0.001", "10", "10", f"{slow:.6g}"],
        ["fast", "0.1", "6", "6", f"{fast:.6g}"],
        ["own", "-", "-", "2", f"{own:.6g}"],
    ]
    shown = json.loads(CliRunner().invoke(main, ["inspect", "slow", "fast", "--json"]).stdout)
    del shown["runs"]["fast"]["metrics"]["loss_average"]
    assert shown["runs"]["fast"] == {
        "step": 6,
        "settings": {"optimizer.lr": 0.1, "steps": 6},
        "metrics": {"loss": fast},
    }
    refused = CliRunner().invoke(main, ["inspect", "slow", "model.py"])
    assert (refused.exit_code, "model.py is not a run's folder" in refused.stderr) == (1, True)
