from collections.abc import Iterator
from typing import Any

import click

from stepwell._messages import listed
from stepwell.cli._common import aligned, json_option, plain_messages, print_json


@click.command(short_help="Show what is in a run, a checkpoint or a file.")
@click.argument("path", metavar="PATH...", nargs=-1, required=True)
@click.option("--verify", is_flag=True, help="Also read every tensor, and check its checksum.")
@json_option
def inspect(path: tuple[str, ...], verify: bool, as_json: bool) -> None:
    """Show what is in a run, a checkpoint, TFRecord files, event files or a safetensors file.

    The kind is told from the contents. Checkpoints may be stepwell's or TensorFlow's. Several runs
    give one table of the settings in which they differ, and their last metrics.

    \b
    Examples:
      stepwell inspect runs/first
      stepwell inspect runs/*
      stepwell inspect "data/train-*.tfrecord" --json
    """
    from stepwell.cli._contents import contents_of

    if len(path) > 1 and verify:
        raise click.UsageError("--verify takes one PATH.")
    with plain_messages(ValueError):
        if len(path) > 1:
            from stepwell.cli._comparison import comparison

            contents = comparison(path)
            lines = _compared(contents["runs"])
        else:
            contents = contents_of(path[0], verify=verify)
            lines = _lines(_with_graph_spread_out(contents))
        if as_json:
            print_json(contents)
        else:
            click.echo("\n".join(lines))


def _compared(runs: dict[str, Any]) -> Iterator[str]:
    settings = list(next(iter(runs.values()))["settings"])
    metrics = sorted({name for run in runs.values() for name in run["metrics"]})
    rows = [
        [name, *run["settings"].values(), run["step"], *map(run["metrics"].get, metrics)]
        for name, run in runs.items()
    ]
    cells = [[_text(value) or "-" for value in row] for row in rows]
    return aligned([["run", *settings, "step", *metrics], *cells])


def _with_graph_spread_out(contents: dict[str, Any]) -> dict[str, Any]:
    """The contents, with the graph's facts and tables ahead of the long list of variables."""
    if (graph := contents.get("graph")) is None:
        return contents
    own = {"graph": f"{graph['path']}" + f" ({graph.get('nodes')} nodes)" * ("nodes" in graph)}
    if graph.get("source") == "torch":
        own["graph"] += ", of a torch model"
    for key in ("losses", "unsupported_ops"):
        if key in graph:
            own[key.replace("_", " ")] = ", ".join(graph[key]) or "none"
    if graph.get("outputs") and not graph.get("signatures"):
        own["likely outputs"] = listed(graph["outputs"], 12)
    remarks = list(graph.get("problems", ()))
    if graph.get("optimizers") == []:
        own["optimizer"] = "none"
    for each in graph.get("optimizers", ()):
        settings = _text(each["settings"] | ({"lr": each["schedule"]} if each["schedule"] else {}))
        clipping = [f"gradients {words}" for words in each["clipping"]]
        parts = [
            each["kind"] or "unknown",
            each["loss"] and f"on {each['loss']}",
            settings,
            *clipping,
        ]
        own[f"optimizer {each['name']}"] = "; ".join(filter(None, parts))
        remarks += [f"{each['name']}: {text}" for text in each["problems"] + each["notes"]]
    own |= {f"note {number}": text for number, text in enumerate(remarks, 1)}
    tables = {key: graph.get(key) for key in ("inputs", "features")}
    for name, signature in graph.get("signatures", {}).items():
        tables |= {f"{name} {side}": tensors for side, tensors in signature.items()}
    spread: dict[str, Any] = {}
    for key, value in contents.items():
        spread |= own | tables if key == "graph" else {key: value}
    return spread


def _lines(contents: dict[str, Any]) -> Iterator[str]:
    """The single facts first, then a table for each dict of dicts."""
    tables = {key: value for key, value in contents.items() if _is_table(value)}
    facts = [[f"{key}:", _text(value)] for key, value in contents.items() if key not in tables]
    yield from aligned([fact for fact in facts if fact[1]])
    for title, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        cells = [[name, *(_text(row.get(c)) for c in columns)] for name, row in rows.items()]
        yield ""
        yield from aligned([[title, *columns], *cells])


def _is_table(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(row, dict) for row in value.values())


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(each)}" for key, each in value.items())
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)
