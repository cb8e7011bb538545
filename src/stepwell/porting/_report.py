"""What a port did, and what a checkpoint cannot carry."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

from torch import nn

from stepwell._messages import listed
from stepwell.porting._flow import CONVOLUTIONS
from stepwell.porting._matching import Matches
from stepwell.porting._variables import Variable


@dataclasses.dataclass(frozen=True)
class Report:
    """What `load` or `save` did. Print it, and read its notes once.

    Attributes:
        path: The checkpoint that was read or written.
        step: Its step, if that is known.
        resumes: Whether an optimizer was loaded. A session whose `init` returns such a report
            begins at its step.
        matched: The checkpoint's name for each variable, by the model's name.
        slots: The slots and averages that came with each variable.
        missing: The reason for each variable that was left as it was, by the model's name.
        left_over: The names in the checkpoint that were not used.
        notes: What was guessed or reordered, and the settings that are likely to differ.
    """

    path: str
    step: int | None
    resumes: bool  # whether an optimizer was loaded, so that a session goes on from `step`
    matched: dict[str, str]  # each name in the model, and its name in TensorFlow
    slots: dict[str, list[str]]  # each name in the model, and its slots' and average's there
    missing: dict[str, str]  # each name in the model without a counterpart, and why
    left_over: list[str]  # names in TensorFlow's checkpoint
    notes: list[str]

    def __str__(self) -> str:
        total, width = len(self.matched) + len(self.missing), max(map(len, self.matched), default=0)
        at = "" if self.step is None else f", at step {self.step}"
        matched = []
        for key, name in self.matched.items():
            ends = [each.split("/.ATTR")[0].rpartition("/")[2] for each in self.slots.get(key, ())]
            matched.append(f"{key:{width}}  {name}" + f"  (with {', '.join(ends)})" * bool(ends))
        sections = {
            f"Matched {len(self.matched)} of {total} variables with {self.path}{at}": matched,
            "Missing": list(self.missing.values()),
            "Left over": self.left_over,
            "Notes": self.notes,
        }
        return "\n".join("\n  ".join([f"{h}:", *lines]) for h, lines in sections.items() if lines)


def guesses(matches: Matches) -> Iterator[str]:
    for how, words in [
        ("order", "by their numbers in TensorFlow and their order in the model"),
        ("shape", "as the only ones of their kind and shape"),
    ]:
        if found := [variable for variable, each in matches.guessed.items() if each == how]:
            yield f"Matched {words}: {_layers(found)}."
    if matches.absent:
        yield (
            f"TensorFlow's layers lack {', '.join(v.key for v in matches.absent)}, so scales are 1 "
            "and offsets 0. To train as TensorFlow did, set their requires_grad to False."
        )


def strays(matches: Matches, variables: list[str]) -> Iterator[str]:
    """What belongs to a layer that was loaded, yet has no place: a bias, or peepholes."""
    used = set(matches.found.values())
    scopes = {name.rpartition("/")[0] for v, name in matches.found.items() if v.kind} - {""}
    if found := [n for n in variables if n not in used and n.rpartition("/")[0] in scopes]:
        yield f"Layers were loaded without {some(found)}, so they may compute something else."


def settings(variables: Iterable[Variable]) -> Iterator[str]:
    """The settings in which a torch layer is likely to differ from the one that was trained."""
    notes: dict[str, list[Variable]] = {}
    for variable in variables:
        for note in _settings_of(variable):
            notes.setdefault(note, []).append(variable)
    for note, found in notes.items():
        yield f"{_layers(found)}: {note}"


def _settings_of(variable: Variable) -> Iterator[str]:
    layer = variable.layer
    if any(variable.layout.runs):
        yield "reordered between torch's flattened [C, H, W] and TensorFlow's [H, W, C]."
    if variable.role == "moving_mean":
        if getattr(layer, "momentum", None) == 0.1:
            yield (
                "momentum is torch's 0.1. It is 1 - decay, so tf.layers' 0.99 is momentum=0.01, "
                "and slim's 0.999 is 0.001."
            )
        elif 0.5 < (momentum := getattr(layer, "momentum", None) or 0) < 1:
            yield (
                f"momentum is {momentum:g}, which looks like TensorFlow's decay. torch's is "
                f"1 - decay, so that is momentum={1 - momentum:.6g}."
            )
        if getattr(layer, "eps", None) == 1e-5:
            yield "eps is torch's 1e-5, and TensorFlow's default is 1e-3."
    elif isinstance(layer, nn.LayerNorm | nn.GroupNorm) and layer.eps == 1e-5:
        yield "eps is torch's 1e-5. Keras's default is 1e-3; contrib's 1e-12, or 1e-6 for groups."
    elif isinstance(layer, CONVOLUTIONS) and not isinstance(layer.padding, str):
        if any(stride > 1 and pad for stride, pad in zip(layer.stride, layer.padding, strict=True)):
            yield (
                "with a stride, TensorFlow's SAME padding may be one more after than before, "
                "which padding= cannot express. Use F.pad."
            )
    elif variable.kind.startswith("lstm") and variable.role == "bias":
        yield (
            "the whole bias is in bias_ih. To train as TensorFlow did, set requires_grad of "
            "bias_hh to False."
        )


def _layers(variables: list[Variable]) -> str:
    return some(list(dict.fromkeys(v.key.rpartition(".")[0] or v.key for v in variables)))


def some(names: list[str]) -> str:
    return listed(names, 8)
