"""Takes the older dialects' keys out of a job's layers, and puts native ones in their place.

They are read only after the last layer, since each key's meaning depends on others. Where a native
key and an older one set the same thing, the later layer wins.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from stepwell.dialects.choosing import DIALECTS, MODEL_SETTINGS, Dialect, marks_among, mixture
from stepwell.dialects.model_settings import BATCH_SIZES, is_shifted
from stepwell.dialects.reading import Reading, ignored_note, optimizer_named
from stepwell.jobs._logging import log_line
from stepwell.jobs._problems import Problems, key_hint
from stepwell.jobs._schema import Settings

Table = dict[str, Any]

_NATIVE = [field.name for field in dataclasses.fields(Settings)]
_OLDER = sorted({key for dialect in DIALECTS for key in dialect.keys})
_FOR_ANY_OPTIMIZER = ("optimizer.lr", "optimizer.clip_norm", "optimizer.gradient_noise")
_FOR_ANY_SCHEDULE = ("warmup_steps", "minimum")
_MOST_STRAYS = 100  # unknown keys to find a likeness for
_SIZES = ("steps", "data.batch_size")


def is_foreign(table: Table) -> bool:
    """Whether an included file is another program's, rather than a job with some older keys."""
    model = table.get("model")
    function = model.get("function") if isinstance(model, dict) else model
    is_job = re.fullmatch(r".+:[^\W\d][\w.]*", function if isinstance(function, str) else "")
    includes = re.search(r"\.(toml|ya?ml|jsonc?)\b", str(table.get("include")), re.I)
    return bool(marks_among(table)) and not is_job and not includes


class OlderKeys:
    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._layers: list[str] = []  # their origins, lowest first
        self._marked: list[str] = []  # those of them that show a dialect
        self._foreign: dict[str, list[str]] = {}  # the keys of each foreign file
        self._values: Table = {}
        self._origins: dict[str, str] = {}

    def native_part(self, layer: Table, origin: str, *, foreign: bool = False) -> Table:
        """Keep the older keys of this layer, and return the rest."""
        if origin not in self._layers:
            self._layers.append(origin)
        if marks_among(layer):
            self._marked.append(origin)
        if foreign:
            self._foreign[origin] = list(layer)
        if layer.get(BATCH_SIZES[1]) is not None:  # it outranks its other name in earlier layers
            self._values.pop(BATCH_SIZES[0], None)
        rest = {}
        for key, value in layer.items():
            if foreign:
                is_older = key in _OLDER or key in ("optimizer", "schedule")
            else:
                is_older = key in _OLDER or (key == "schedule" and is_shifted(value))
            if is_older:
                self._values[key], self._origins[key] = value, origin
            elif not foreign:
                rest[key] = value
        return rest

    def resolve(self, table: Table) -> None:
        """Add to `table`, which holds the native keys of all layers, what the older keys say."""
        marks = marks_among(key for key, value in self._values.items() if value is not None)
        marks = marks or marks_among(self._values)
        dialect = next(iter(marks), None)
        self._refuse_strays(table, list(marks))
        if dialect is None:
            return
        if len(marks) > 1:
            key = list(marks.values())[1]
            self._problems.add(key, f"this {mixture(marks)}", origin=self._origins[key])
        home = self._marked[0]
        self._report(dialect, self._translate(table, dialect, home))

    def _refuse_strays(self, table: Table, dialects: list[Dialect]) -> None:
        known = {key for dialect in dialects for key in dialect.keys}
        known |= {"schedule"} if MODEL_SETTINGS in dialects else set()
        for key, origin in self._origins.items():
            if key in self._values and key not in known and origin not in self._foreign:
                del self._values[key]
                first = next((each for each in DIALECTS if key in each.keys), MODEL_SETTINGS)
                cause = (
                    f"no such key here. It goes with {first.name} keys such as {first.marks[0]}; "
                    "the job's own belong in [optimizer] and [schedule]."
                )
                self._problems.add(key, cause, origin=origin)
        for key in [key for key in table if key not in _NATIVE][:_MOST_STRAYS]:
            advice = key_hint("", key, [*_NATIVE, *sorted(known), *_OLDER])
            if advice.startswith("Did you") and any(repr(each) in advice for each in _OLDER):
                del table[key]
                self._problems.add(key, f"no such key. {advice}")

    def _translate(self, table: Table, dialect: Dialect, home: str) -> set[str]:
        """Return the keys that had an effect."""
        is_older = self._settle_optimizer(table, dialect, home)
        reading = dialect.read(self._values)
        if is_older and reading.remark:
            log_line(f"{self._origins['optimizer']}: {reading.remark}")
        has_schedule = self._make_way_for_schedule(table, dialect, reading, is_older)
        # A native job that gets one older key later on is not short of the others.
        is_whole = is_older or self._rank(table, "optimizer.name") >= self._layers.index(home)

        def applies(place: str, key: str) -> bool:
            if place.startswith("schedule.") and not has_schedule:
                return False
            if place.startswith("optimizer.") and not (is_older or place in _FOR_ANY_OPTIMIZER):
                return False
            if key not in reading.given:
                is_needed = is_whole or place.startswith("schedule.")
                return is_needed and self._rank(table, place) < 0
            return self._wins(table, place, key)

        used = set()
        for place, key, cause, is_missing in reading.mistakes:
            if applies(place, key):
                used.add(key)
                origin = self._origins.get(key, home)
                self._problems.add("" if is_missing else key, cause, origin=origin)
                if place in _SIZES:  # a stand-in, lest the same mistake be reported as a gap
                    reading.put(place, key, 1)
        if any(each.place.startswith("schedule.") for each in reading.mistakes):
            used |= {key for place, key in reading.sources.items() if place.startswith("schedule.")}
            has_schedule = False
        for place, value in reading.values.items():
            if applies(place, key := reading.sources[place]):
                used.add(key)
                self._put(table, place, value, key)
        return used

    def _settle_optimizer(self, table: Table, dialect: Dialect, home: str) -> bool:
        """Whether the optimizer that was named last is the dialect's. If so, take its name."""
        rank = self._rank(table, "optimizer.name")
        if rank < 0 or rank < self._layer_of("optimizer"):
            self._drop(table, "optimizer.name")
            return True
        name = table["optimizer"].get("name") if isinstance(table["optimizer"], dict) else None
        if rank < self._layers.index(home) or not optimizer_named(name, dialect.optimizers):
            return False
        self._values["optimizer"], self._origins["optimizer"] = name, self._layers[rank]
        self._drop(table, "optimizer.name")
        return True

    def _make_way_for_schedule(
        self, table: Table, dialect: Dialect, reading: Reading, is_older: bool
    ) -> bool:
        """Whether the dialect's schedule is the job's. If so, remove the one that it replaces."""
        asking = [key for key in dialect.schedule_marks if key in reading.given]
        if self._rank(table, "schedule.name") < 0:
            return is_older or bool(asking)
        if not asking or not self._wins(table, "schedule.name", max(asking, key=self._layer_of)):
            return False
        old = table["schedule"] if isinstance(table["schedule"], dict) else {}
        table["schedule"] = {key: old[key] for key in _FOR_ANY_SCHEDULE if key in old}
        return True

    def _wins(self, table: Table, place: str, key: str) -> bool:
        native, older = self._rank(table, place), self._layer_of(key)
        if place == "steps":
            native = max(native, self._rank(table, "epochs"))
        if native == older and place not in _SIZES and key != "optimizer":
            cause = f"this and {place} set the same thing. Keep one of them."
            self._problems.add(key, cause, origin=self._origins[key])
        # The optimizer's name implies only defaults.
        return native < 0 if key == "optimizer" else native < older

    def _rank(self, table: Table, place: str) -> int:
        """The layer that set the native key, or put something else in its table's place; or -1."""
        section, _, name = place.partition(".")
        if section not in table:
            return -1
        if not isinstance(table[section], dict):
            place = section
        elif name and name not in table[section]:
            return -1
        return self._layers.index(self._problems.origins[place])

    def _layer_of(self, key: str) -> int:
        return self._layers.index(self._origins[key]) if key in self._values else -1

    def _put(self, table: Table, place: str, value: Any, key: str) -> None:
        *sections, name = place.split(".")
        for section in sections:
            if not isinstance(table.get(section), dict):
                table[section] = {}
            table = table[section]
        table[name] = value
        self._problems.origins[place] = self._origins.get(key, self._problems.origins[""])
        self._problems.written_as[place] = key

    def _drop(self, table: Table, place: str) -> None:
        section, _, name = place.partition(".")
        if isinstance(table.get(section), dict):
            table[section].pop(name, None)
        else:
            table.pop(section, None)

    def _report(self, dialect: Dialect, used: set[str]) -> None:
        unused = {key for key, value in self._values.items() if value is not None} - used
        for origin in self._layers:
            own = [key for key in self._values if self._origins[key] == origin]
            keys = self._foreign.get(origin, own)
            if ignored := [key for key in keys if key in unused or key not in self._origins]:
                log_line(f"{origin}: {ignored_note(ignored, dialect.keys - self._values.keys())}")
