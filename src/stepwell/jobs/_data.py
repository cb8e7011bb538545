"""A job's [data] and [evaluation.data]."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from stepwell._arguments import integer
from stepwell._compat import pytree
from stepwell.data import FixedLen, TFRecordDataset, VarLen
from stepwell.data._records._files import find_files
from stepwell.errors import SettingsError
from stepwell.jobs import _code, _returned, _schema
from stepwell.jobs._logging import log_line
from stepwell.jobs._problems import Problems, below, hint

_FOR_FILES = ("features", "on_damage", "shuffle_buffer")
_FOR_DATASETS = ("batch_size", "shuffle", "drop_last", "workers")


def for_evaluation(training: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The evaluation's table, completed from the training data's."""
    dropped = {"shuffle", "drop_last"}
    if "files" in own:
        dropped |= {"function", "arguments"}
    elif "function" in own:
        same = own["function"] == training.get("function")
        dropped |= {"files", *_FOR_FILES, *(() if same else ["arguments"])}
    inherited = {name: value for name, value in training.items() if name not in dropped}
    table = inherited | dict(own)
    if all(isinstance(each.get("arguments"), dict) for each in (inherited, own)):
        table["arguments"] = inherited["arguments"] | own["arguments"]
    return table


@dataclasses.dataclass
class DataConfig:
    settings: _schema.Data
    key: str
    training: bool
    function: Callable[[], Any] | None
    features: Any
    transform: Callable[[Any], Any] | None
    keeps_names: bool = False  # for a graph whose inputs are fed by feature

    def build(self, seed: int, problems: Problems) -> Iterable[Any]:
        settings = self.settings
        shuffle = self.training if settings.shuffle is None else settings.shuffle
        if self.function is None:
            assert settings.files is not None
            assert settings.batch_size is not None
            records = TFRecordDataset(
                settings.files,
                batch_size=settings.batch_size,
                features=self.features,
                drop_last=settings.drop_last,
                shuffle=shuffle,
                shuffle_buffer=settings.shuffle_buffer,
                seed=seed,
                on_damage=settings.on_damage,
            )
            return (
                DataLoader(records, None, num_workers=settings.workers)
                if settings.workers
                else records
            )
        data = _returned.data_from(self.function, settings.function)
        if isinstance(data, TFRecordDataset | DataLoader) or (
            settings.batch_size is None and _is_batched(data)
        ):
            for name in _changed(settings, _FOR_DATASETS) if self.training else ():
                cause = f"this has no effect, since {settings.function} makes the batches itself"
                if older := problems.written_as.get(below(self.key, name)):
                    log_line(
                        f"{older}: {cause}"
                    )  # no mistake, as its file may serve other programs
                    settings.batch_size = None
                else:
                    problems.add(below(self.key, name), cause)
            return data  # type: ignore[no-any-return]
        streamed = isinstance(data, IterableDataset)
        is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if not streamed and (not is_indexed or (isinstance(data, Mapping) and 0 not in data)):
            raise ValueError(
                f"{settings.function} must return a dataset, a loader, or with no batch_size any "
                f"iterable of batches; got {type(data).__name__}"
            )
        if not streamed and len(data) == 0:
            raise ValueError(f"{settings.function} returns no samples")
        if settings.batch_size is None:
            raise ValueError(f"batch_size is needed, since {settings.function} returns a dataset")
        if streamed and settings.shuffle:
            raise ValueError("an IterableDataset cannot be shuffled from outside")
        if isinstance(data, _returned.Restarted) and settings.workers > 1:
            raise ValueError("each of the workers would give all of a generator's samples: use 1")
        return DataLoader(
            data,
            settings.batch_size,
            shuffle=shuffle and not streamed,
            drop_last=settings.drop_last,
            num_workers=settings.workers,
        )

    def prepared(self, batch: Any, device: torch.device) -> Any:
        """The batch on the device and transformed; with `target`, as a tuple that ends in it."""
        if device.type != "cpu" and isinstance(batch, Mapping) and hasattr(batch, "to"):
            batch = batch.to(device)  # a tokenizer's batch, which is no dict
        elif device.type != "cpu":
            batch = pytree.tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), batch)
        if self.transform is not None:
            batch = self.transform(batch)
        inputs, target = self.settings.inputs, self.settings.target
        if target is None or self.keeps_names:
            return batch
        if not isinstance(batch, Mapping):
            kind = type(batch).__name__
            raise SettingsError(
                f"{self.key}.target: this needs batches that are dicts, not a {kind}"
            )
        for name in [*(inputs or ()), target]:
            if name not in batch:
                raise SettingsError(f"{self.key}: a batch has no {name!r}. {hint(name, batch)}")
        rest = {name: value for name, value in batch.items() if name != target}
        given = [batch[name] for name in inputs] if inputs else [*rest.values()]
        return (*(given if inputs or len(given) == 1 else [rest]), batch[target])


def configure(
    settings: _schema.Data, key: str, problems: Problems, *, training: bool
) -> DataConfig:
    function = transform = None
    features: Any = settings.features
    if (settings.function is None) == (settings.files is None):
        problems.add(key, "give either files (TFRecords) or function (module:function)")
    elif settings.function is not None:
        call = _schema.Call(function=settings.function, arguments=settings.arguments)
        function = _code.with_arguments(call, key, problems)
        settings.arguments = call.arguments
        for name in _changed(settings, _FOR_FILES):
            problems.add(below(key, name), "this goes with files, not with function")
    else:
        with problems.catching(below(key, "files")):
            find_files(settings.files or [])
        if settings.batch_size is None:
            problems.add(below(key, "batch_size"), "this is required with files, but missing")
        if settings.arguments:
            problems.add(below(key, "arguments"), "this goes with function, not with files")
        if isinstance(features, dict):
            features = dict(_specs(features, below(key, "features"), problems))
    for name, least in [("batch_size", 1), ("shuffle_buffer", 1), ("workers", 0)]:
        with problems.catching(below(key, name)):
            integer(
                name,
                least if getattr(settings, name) is None else getattr(settings, name),
                at_least=least,
            )
    if settings.inputs and settings.target is None:
        problems.add(below(key, "inputs"), "this needs target too")
    if settings.transform is not None:
        place = below(key, "transform")
        transform = _code.with_arguments(settings.transform, place, problems, takes=("batch",))
    return DataConfig(settings, key, training, function, features, transform)


def _specs(
    features: dict[str, _schema.Feature], key: str, problems: Problems
) -> Iterator[tuple[str, FixedLen | VarLen]]:
    for name, feature in features.items():
        options = {each: getattr(feature, each) for each in ("hash_buckets", "sequence", "key")}
        with problems.catching(below(key, name)):
            if not feature.variable_length:
                options |= dict(default=feature.default, raw=feature.raw)
                yield name, FixedLen(feature.dtype, feature.shape or (), **options)
            elif fixed := _changed(feature, ("shape", "default", "raw")):
                raise ValueError(f"{fixed[0]} does not go with variable_length")
            else:
                yield name, VarLen(feature.dtype, **options)


def _changed(section: Any, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(section, name) != getattr(type(section), name)]


def _is_batched(data: Any) -> bool:
    is_samples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    return isinstance(data, Iterable) and not is_samples and not isinstance(data, Mapping | Tensor)
