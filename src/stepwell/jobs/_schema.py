"""The keys of a job file. docs/reference/jobs.md says what each one means."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

# A field called `rest` takes the table's other keys: the arguments of what `name` names.


@dataclass(kw_only=True)
class Call:
    SHORT_FOR: ClassVar[str] = "function"  # a string in the table's place sets this key
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Graph:
    graph: str
    assets: list[str] | dict[str, str] | None = None
    inputs: list[str] | dict[str, str | int] | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    evaluation_constants: dict[str, Any] = field(default_factory=dict)
    loss: list[str] | None = None
    output: str | None = None
    optimizer: str | None = None
    restart: bool = False


@dataclass(kw_only=True)
class Feature:
    SHORT_FOR: ClassVar[str] = "dtype"
    dtype: str
    shape: list[int] | None = None
    variable_length: bool = False
    default: Any = None
    raw: bool = False
    hash_buckets: int | None = None
    sequence: bool = False
    key: str | None = None


@dataclass(kw_only=True)
class Data:
    SHORT_FOR: ClassVar[str] = "function"
    function: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    files: list[str] | None = None
    features: dict[str, Feature] | list[str] | None = None
    on_damage: Literal["raise", "skip"] = "raise"
    batch_size: int | None = None
    shuffle: bool | None = None
    shuffle_buffer: int = 10_000
    drop_last: bool = False
    workers: int = 0
    transform: Call | None = None
    inputs: list[str] | None = None
    target: str | None = None


@dataclass(kw_only=True)
class Group:
    match: list[str]
    frozen: bool = False
    rest: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Mask:
    match: list[str]
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Optimizer:
    SHORT_FOR: ClassVar[str] = "name"
    name: str = "AdamW"
    groups: list[Group] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    average_buffers: bool | None = None  # None, so that an older run's settings show no change
    step_in_backward: bool | None = None
    rest: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class GraphOptimizer(Optimizer):
    name: str = "graph"


@dataclass(kw_only=True)
class Schedule:
    SHORT_FOR: ClassVar[str] = "name"
    name: str = "constant"
    warmup_steps: int = 0
    minimum: float | None = None
    schedules: list[Schedule] = field(default_factory=list)  # of a join
    rest: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Periodic:
    every_steps: int | None = None
    every_seconds: float | None = None
    every_epochs: int | None = None


@dataclass(kw_only=True)
class Evaluation(Periodic):
    data: Data | None = None
    metrics: list[Call] = field(default_factory=list)
    function: Call | None = None
    averaged: bool | None = None
    batches: int | None = None
    at_start: bool = False


@dataclass(kw_only=True)
class Checkpoints(Periodic):
    keep: int | None = 5
    keep_every_hours: float | None = None
    keep_best: str | None = None
    best_is: Literal["min", "max"] | None = None
    best_count: int = 1
    background: bool = True
    frozen: Literal["save", "omit"] = "save"
    format: Literal["stepwell", "tensorflow"] | None = None


@dataclass(kw_only=True)
class Summaries(Periodic):
    enabled: bool = True
    mlflow: dict[str, Any] | None = None
    wandb: dict[str, Any] | None = None
    histograms_every_steps: int | None = None


@dataclass(kw_only=True)
class WarmStart:
    SHORT_FOR: ClassVar[str] = "path"
    path: str
    assignment_map: dict[str, str] | None = None
    partial: bool = False
    averaged: bool = False
    optimizer: bool = False


@dataclass(kw_only=True)
class Hook:
    SHORT_FOR: ClassVar[str] = "name"
    name: str
    rest: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Cluster:
    SHORT_FOR: ClassVar[str] = "strategy"
    strategy: Literal["replicate", "shard"] = "replicate"
    overlap: bool = False
    units: list[str] = field(default_factory=list)
    split_data: bool = True
    timeout: float = 600.0
    aggregate: int | None = None


@dataclass(kw_only=True)
class Settings:
    model: Call
    loss: Call
    data: Data
    steps: int | None = None
    epochs: int | None = None
    accumulate: int = 1
    seed: int = 0
    device: str = "auto"
    threads: int | None = None
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    compile: bool = False
    on_nonfinite: Literal["stop", "skip", "rollback", "ignore"] | None = None
    retries: int = 10
    dir: Path | None = None
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    evaluation: Evaluation | None = None
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    summaries: Summaries = field(default_factory=Summaries)
    warm_start: WarmStart | None = None
    hooks: list[Hook] = field(default_factory=list)
    cluster: Cluster = field(default_factory=Cluster)


@dataclass(kw_only=True)
class GraphSettings(Settings):
    """The settings of a job whose [model] has the key `graph`."""

    model: Graph  # type: ignore[assignment]
    loss: Call | None = None  # type: ignore[assignment]
    optimizer: GraphOptimizer = field(default_factory=GraphOptimizer)
