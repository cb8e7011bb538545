"""Moves a variable's rows or columns from one vocabulary's numbering to another's."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from stepwell import _filesystem as fs
from stepwell._arguments import as_text, choice, integer

Vocabulary: TypeAlias = str | os.PathLike[str] | Sequence[str | bytes]


class VocabInfo(NamedTuple):
    """Describes a change of vocabulary, so that each word's row follows it to its new place.

    Attributes:
        new_vocab: The model's vocabulary: a file with a word on each line, or a list of words.
        new_vocab_size: How many of its words the variable has entries for.
        num_oov_buckets: How many entries follow those, for unknown words.
        old_vocab: The checkpoint's vocabulary, in either form.
        old_vocab_size: How many of its first words to use, or -1 for all.
        backup_initializer: A function from a shape to the entries of new words and of the buckets.
            By default they are zero.
        axis: The axis that has an entry for each word, in TensorFlow's layout. It is 1 for an
            output layer's classes.

    Example:
        >>> words = sw.porting.VocabInfo("new.txt", 50_000, 10, old_vocab="old.txt")
    """

    new_vocab: Vocabulary
    new_vocab_size: int
    num_oov_buckets: int
    old_vocab: Vocabulary
    old_vocab_size: int = -1
    backup_initializer: Callable[[list[int]], Any] | None = None
    axis: int = 0


class Remapping:
    def __init__(self, name: str, info: VocabInfo, shape: Sequence[int]) -> None:
        if not isinstance(info, VocabInfo):
            raise TypeError(f"The vocabulary of {name} must be a VocabInfo, got {info!r}")
        if info.backup_initializer is not None and not callable(info.backup_initializer):
            raise TypeError(
                f"backup_initializer must be a function of a shape, got {info.backup_initializer!r}"
            )
        self._name, self._info, self._shape = name, info, list(shape)
        self.axis = int(choice("axis", info.axis, range(min(len(shape), 2))))
        size = integer("new_vocab_size", info.new_vocab_size)
        if size + integer("num_oov_buckets", info.num_oov_buckets) != shape[self.axis]:
            raise ValueError(
                f"{name} has {shape[self.axis]} entries along axis {self.axis}, but new_vocab_size "
                f"and num_oov_buckets make {size} + {info.num_oov_buckets}"
            )
        limit = integer("old_vocab_size", info.old_vocab_size, at_least=-1)
        old: dict[bytes, int] = {}
        for index, word in enumerate(_words("old_vocab", info.old_vocab, limit)):
            if old.setdefault(word, index) != index:
                raise ValueError(f"old_vocab has {word!r} twice: at {old[word]} and at {index}")
        self._old_size = len(old)
        words = _words("new_vocab", info.new_vocab, size)
        pairs = [(index, old[word]) for index, word in enumerate(words) if word in old]
        self._new, self._old = torch.tensor(pairs, dtype=torch.int64, device="cpu").view(-1, 2).T

    def apply(self, old: Tensor, rest: Tensor | float | None = None) -> Tensor:
        """`rest` has the entries that are new; by default they come from the initializer."""
        if len(self._old) and int(self._old.max()) >= old.shape[self.axis]:
            raise ValueError(
                f"old_vocab has {self._old_size} words, but the checkpoint has only "
                f"{old.shape[self.axis]} for {self._name}. Is old_vocab_size missing?"
            )
        new = old.new_zeros(self._shape)
        if rest is not None:
            new[...] = rest
        elif self._info.backup_initializer is not None:
            new[...] = torch.as_tensor(self._info.backup_initializer(list(self._shape))).detach()
        return new.index_copy_(self.axis, self._new, old.index_select(self.axis, self._old))


def _words(argument: str, vocabulary: Vocabulary, count: int) -> list[bytes]:
    """The first `count`, or with -1 all."""
    if isinstance(vocabulary, str | os.PathLike):
        lines = (
            fs.read_bytes(as_text("A vocabulary", vocabulary))
            .replace(b"\r", b"")
            .removesuffix(b"\n")
        )
        words = lines.split(b"\n") if lines else []
    elif isinstance(vocabulary, Sequence) and all(isinstance(w, str | bytes) for w in vocabulary):
        words = [word.encode() if isinstance(word, str) else word for word in vocabulary]
    else:
        raise TypeError(f"{argument} must be a file's path or a list of words, got {vocabulary!r}")
    if count > len(words):
        raise ValueError(f"{argument}_size is {count}, but {argument} has {len(words)} words")
    return words if count < 0 else words[:count]
