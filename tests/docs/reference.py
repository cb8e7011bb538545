"""Writes the reference from the docstrings: `python -m tests.docs.reference`."""

import inspect
import re

from google.protobuf.message import Message

import stepwell
from tests.docs import api_pages
from tests.helpers import ROOT
from tests.test_public_surface import describe, signature

FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- Written by `python -m tests.docs.reference`. Edit the docstrings instead. -->\n\n"
INTRODUCTION = """\
# All names

These are the public names, after `import stepwell as sw`. All others are private. `help()` shows
the same text as the pages that are linked here. The `stepwell` command has
[its own page](command.md).

| Module | Names |
|---|---|"""
V1 = """\
Each of these has the arguments and the meaning of its namesake in TensorFlow 1.15, and links to the
page that says what differs."""

# By the name, or else by the longest start of the module that defines it.
PAGE_OF = {
    "graph": "graphs.md",
    "GraphError": "graphs.md#modules",
    "v1._sessions.monitored_session": "monitored-sessions.md",
    "v1._sessions.scaffold": "monitored-sessions.md#scaffolds-and-creators",
    "v1._sessions.session_manager": "monitored-sessions.md#scaffolds-and-creators",
    "v1._sessions.supervisor": "monitored-sessions.md#supervisor",
    "Session": "session.md",
    "hook": "hooks.md#your-own-hook",
    "session.hooks": "hooks.md",
    "session.hooks.summaries": "summaries.md",
    "session.hooks.profiler": "summaries.md#profiler",
    "session.hooks.throughput": "summaries.md#throughput",
    "checkpoint": "checkpoints.md#reading",
    "checkpoint._warm_start": "checkpoints.md#warm-starts",
    "data._features": "features.md",
    "data._coordinator": "queues.md",
    "v1._queues": "queues.md",
    "data._stateful": "resuming-data.md#resuming-a-long-stream-quickly",
    "data._records": "records.md",
    "distributed._cluster": "clusters.md#clusterspec",
    "distributed._launch": "clusters.md",
    "formats.protos.cluster": "clusters.md#clusterspec",
    "ClusterError": "clusters.md#deadlines-and-faults",
    "distributed._gradients.ddp": "sharding.md#replicating",
    "distributed._gradients.fsdp": "sharding.md#sharding",
    "distributed._data": "distributed.md#splitting-the-data",
    "distributed._totals": "distributed.md#evaluation",
    "dialects.hparams": "older-settings.md#decay-keys",
    "CancelledError": "queues.md#stops-and-errors",
    "OutOfRangeError": "queues.md#stops-and-errors",
    "CheckpointError": "checkpoints.md#crashes-and-damage",
    "DataError": "records.md#damage-and-limits",
    "SettingsError": "jobs.md",
    "errors": "session.md#faults",
    "formats.protos.example": "records.md",
    "formats.protos.saver": "tensorflow-checkpoints.md#tftrains-functions",
    "distributed._servers": "parameter-servers.md",
    "gradients": "gradients.md",
    "kernels": "custom-rules.md",
    "linear": "linear.md",
    "optim": "update-rules.md",
    "optim._base": "optimizers.md",
    "optim._moving_average": "gradients.md#moving-averages",
    "optim._trace": "custom-rules.md",
    "porting": "porting.md",
    "porting._warm_start": "checkpoints.md#warm-starts",
    "schedules": "schedules.md",
    "summary": "summaries.md",
    "v1": "v1.md",
    "v1._optimizers.adam_opt": "v1.md#adamopt",
    "v1._queues.batch_functions": "queues.md",
    "v1._sessions.device_setter": "parameter-servers.md#tftrains-names",
    "v1._optimizers.sync_replicas": "parameter-servers.md#tftrains-names",
    "v1._saving.checkpoint": "saver.md#checkpoint-and-checkpointmanager",
    "v1._saving.checkpoint_reader": "tensorflow-checkpoints.md#tftrains-functions",
    "v1._saving.checkpoint_state": "tensorflow-checkpoints.md#tftrains-functions",
    "v1._optimizers.decay": "v1.md#decays",
    "v1._optimizers.gradients": "gradients.md",
    "v1._saving.graph_export": "graph-export.md",
    "v1._saving.graph_import": "graph-export.md#tensorflows-graphs",
    "v1._sessions.hooks": "run-hooks.md",
    "v1._sessions.run_hook": "run-hooks.md#your-own-hook",
    "v1._queues.op_functions": "queues.md#ops-and-runs",
    "v1._queues.producer_functions": "queues.md",
    "v1._queues.classes": "queues.md#queues",
    "v1._saving.saver": "saver.md",
    "v1._sdca": "linear.md#tensorflows-ops",
    "v1._saving.warm_start": "porting.md#in-stepwellv1",
    "v1._summaries": "older-settings.md#v1summary",
    "v1._file_writer": "older-settings.md#v1summary",
    "v1.queue_runner": "queues.md",
    "get_learning_rate_decay_fn": "older-settings.md#decay-keys",
    "create_train_op": "older-settings.md#v1create_train_op",
}


def page_of(name, value):
    module = value.__module__.removeprefix("stepwell.")
    starts = [start for start in PAGE_OF if module.startswith(start)]
    assert name in PAGE_OF or starts, f"PAGE_OF has no page for {name}, from {module}"
    link = PAGE_OF.get(name) or PAGE_OF[max(starts, key=len)]
    [page] = (ROOT / "docs").rglob(link.partition("#")[0])
    return f"../{page.parent.name}/{link}"


def summary(value):
    if inspect.isclass(value) and issubclass(value, Message):
        return "TensorFlow's protocol message."
    return " ".join((value.__doc__ or "").strip().partition("\n\n")[0].split())


def parts(name, value):
    """Its arguments, and the members that are not among them."""
    if inspect.isclass(value) and issubclass(value, Message):
        return "", [field.name for field in value.DESCRIPTOR.fields]
    own, *lines = (re.sub(r"\(self(, /)?(, )?", "(", line) for line in describe(name, value))
    is_tuple = hasattr(value, "_fields")
    arguments = signature(value) if is_tuple else own.removeprefix("class ").removeprefix(name)
    fields = value._fields if is_tuple else getattr(value, "__dataclass_fields__", ())
    members = [line.partition(".")[2] for line in lines]
    return arguments, [
        each + (signature(method) if inspect.ismethod(method := getattr(value, each, None)) else "")
        for each in members
        if each not in fields
    ]


def entry(name, value):
    arguments, members = parts(name, value)
    line = f"- [`{name}`]({page_of(name, value)})" + (f" `{arguments}`" if arguments else "")
    notes = [summary(value)]
    if members:
        notes.append("Has " + ", ".join(f"`{each}`" for each in members) + ".")
    return "<br>".join([line, *filter(None, notes)])


def sections(path, module, listed):
    """A name that stands in two places is described in the first."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    lines, again = [], []
    for name, value in values.items():
        if inspect.ismodule(value):
            continue
        if value in listed:
            again.append(f"`{listed[value]}`" + (f" as `{name}`" * (name != value.__name__)))
        else:
            listed[value] = f"{path}.{name}"
            lines.append(entry(name, value))
    text = [
        f"## `{path}`",
        V1 * (path == "sw.v1"),
        "\n".join(lines),
        f"Also here: {', '.join(again)}." * bool(again),
    ]
    yield "\n\n".join(filter(None, text)) + "\n"
    for name, value in values.items():
        if inspect.ismodule(value):
            yield from sections(f"{path}.{name}", value, listed)


def guide_to(name, value):
    link = page_of(name, value)
    text = (FOLDER / link.partition("#")[0]).read_text(encoding="utf-8")
    title = re.search("^# (.*)", text, re.MULTILINE)[1]
    return f"See also [{title}](../{link.removeprefix('../reference/')})."


def reference():
    """The text of each generated page, by its path."""
    pages, rows, listed = {}, [], {}
    for module, names in api_pages.by_module().items():
        pages[FOLDER / "api" / f"{module}.md"] = api_pages.page(module, names, guide_to)
        links = (f"[`{name}`](api/{module}.md#{name.lower()})" for name in names)
        rows.append(f"| [`{module}`](api/{module}.md) | {', '.join(links)} |")
        listed |= {value: f"{module}.{name}" for name, value in names.items()}
    index = [INTRODUCTION, *rows, "", *sections("sw.v1", stepwell.v1, listed)]
    pages[FOLDER / "reference.md"] = "\n".join(index)
    return {path: NOTICE + text for path, text in pages.items()}


if __name__ == "__main__":
    for path, text in reference().items():
        path.write_text(text, encoding="utf-8")
