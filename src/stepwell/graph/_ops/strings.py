"""Ops on strings, which are bytes. Only those that say so read them as UTF-8."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepwell.graph._ops._arrays import (
    Strings,
    Value,
    as_array,
    as_bytes,
    items_of,
    row_lengths,
    row_splits,
    sparse_layout,
    strings,
    through_codes,
)
from stepwell.graph._ops._checks import axis_of, integers
from stepwell.graph._ops.table import ON_STRINGS, op

_Unit = Literal["BYTE", "UTF8_CHAR"]
_CHARACTER = re.compile(rb"[^\x80-\xbf][\x80-\xbf]*")
_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)}
_ESCAPES |= {ord(raw): f"\\{shown}" for raw, shown in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)}
_WIDEST = 10_000  # of a formatted number

# The array ops that only move strings, by the outputs that then hold strings.
_MOVING = {
    None: """BatchToSpaceND BroadcastTo Concat ConcatV2 DynamicPartition DynamicStitch ExpandDims
        Fill Gather GatherNd GatherV2 MirrorPad OneHot Pack Pad PadV2 ParallelDynamicStitch
        RaggedTensorToTensor RandomShuffle Reshape ResourceGather Reverse ReverseSequence ReverseV2
        Roll Select SelectV2 Slice SpaceToBatchND SparseToDense Split SplitV Squeeze StridedSlice
        TensorScatterUpdate Tile Transpose Unpack ZerosLike""",
    (1,): """RaggedGather RaggedTensorToSparse SparseConcat SparseFillEmptyRows SparseReorder
        SparseSlice""",
}
# And those that compare them.
_COMPARING = {
    (): "SetSize",
    (0,): "ListDiff Unique UniqueWithCounts",
    (1,): "DenseToDenseSetOperation",
}
for _ops, _ranked in ((_MOVING, False), (_COMPARING, True)):
    for _ports, _names in _ops.items():
        _adapter = functools.partial(through_codes, ports=_ports, ranked=_ranked)
        ON_STRINGS.update(dict.fromkeys(_names.split(), _adapter))


def _concatenate(x: Strings, y: Strings) -> Strings:
    return np.asarray(x + y, object)


def _equal(x: Strings, y: Strings) -> Tensor:
    return torch.from_numpy(np.asarray(x == y))


ON_STRINGS.update(dict.fromkeys(["Add", "AddV2"], lambda _: _concatenate))
ON_STRINGS.update(Equal=lambda _: _equal, NotEqual=lambda _: lambda x, y: ~_equal(x, y))


def _mapped(change: Callable[[Any], bytes], x: Value) -> Strings:
    return strings(map(change, items_of(x)), x.shape)


def _numbers(values: Iterable[Any], like: Strings, dtype: torch.dtype) -> Tensor:
    return torch.tensor(list(values), dtype=dtype, device="cpu").reshape(like.shape)


@op("AsString")
def as_string(
    x: Value,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: Literal["", " ", "0", "+", "-", "#"] = "",
) -> Strings:
    if max(width, precision) > _WIDEST:
        raise ValueError(f"a number cannot be written with {max(width, precision)} digits")
    if isinstance(x, np.ndarray):
        return _mapped(lambda each: each.rjust(width), x)
    if x.dtype == torch.bool:
        return _mapped(lambda each: b"true" if each else b"false", x)
    kind = "d" if not x.is_floating_point() else "g" if shortest else "e" if scientific else "f"
    digits = f"{width}" * (width >= 0) + f".{precision}" * (precision >= 0)
    return _mapped(f"%{fill}{digits}{kind}".encode().__mod__, x)


@op("StringFormat")
def format_tensors(
    *values: Value, template: str = "%s", placeholder: str = "%s", summarize: int = 3
) -> Strings:
    """Put each tensor in the template, with `summarize` entries from both ends of each axis."""
    first, *rest = template.split(placeholder)
    shown = (_summary(as_array(value), summarize, 0) for value in values)
    text = first + "".join(a + b for a, b in zip(shown, rest, strict=True))
    return strings([as_bytes(text)], ())


def _summary(array: NDArray[Any], most: int, depth: int) -> str:
    if not array.ndim:
        if isinstance(item := array.item(), bytes):
            text = item.decode(errors="surrogateescape").translate(_ESCAPES)
            return f'"{text}"'
        if not isinstance(item, float):
            return str(int(item))
        short = f"{item:.{np.finfo(array.dtype).precision}g}"
        exact = f"{item:.{17 if array.itemsize == 8 else 9}g}"
        return short if array.dtype.type(short) == array else exact
    places: list[int | None] = list(range(len(array)))
    if 0 <= 2 * most < len(array):
        places[most : len(array) - most] = [None]
    gap = "\n" * (array.ndim - 1) + " " * (depth + 1 if array.ndim > 1 else 1)
    parts = ("..." if at is None else _summary(array[at, ...], most, depth + 1) for at in places)
    return f"[{gap.join(parts)}]"


@op("StringToNumber")
def to_number(x: Strings, *, out_type: torch.dtype = torch.float32) -> Tensor:
    def read(text: bytes) -> float:
        try:
            return (float if out_type.is_floating_point else int)(text.replace(b"_", b"?"))
        except ValueError:
            raise ValueError(f"{text[:80]!r} is not a number of type {out_type}") from None

    return _numbers(map(read, items_of(x)), x, out_type)


@op("DecodeRaw")
def decode_raw(x: Strings, *, out_type: torch.dtype, little_endian: bool = True) -> Tensor:
    items, size = items_of(x), out_type.itemsize
    lengths = sorted(set(map(len, items)))
    if len(lengths) > 1 or sum(lengths) % size:
        raise ValueError(f"strings of {lengths[:5]} bytes do not make equal rows of {out_type}")
    if not sum(lengths):
        return torch.empty((*x.shape, 0), dtype=out_type, device="cpu")
    raw = torch.frombuffer(bytearray().join(items), dtype=torch.uint8).view(-1, size)
    return (raw if little_endian else raw.flip(1)).view(out_type).view(*x.shape, -1)


@op("StringLength")
def length(x: Strings, *, unit: _Unit = "BYTE") -> Tensor:
    return _numbers((len(_units(each, unit)) for each in items_of(x)), x, torch.int32)


@op("Substr")
def substring(x: Strings, starts: Tensor, lengths: Tensor, *, unit: _Unit = "BYTE") -> Strings:
    def cut(text: bytes, start: int, length: int) -> bytes:
        units = _units(text, unit)
        if not -len(units) <= start <= len(units):
            raise IndexError(f"the position {start} is not within {text[:80]!r}")
        part = units[start:] if length < 0 else units[start:][:length]
        return part if isinstance(part, bytes) else b"".join(part)

    given = np.broadcast_arrays(x, as_array(starts), as_array(lengths))
    return strings(map(cut, *map(items_of, given)), given[0].shape)


def _units(text: bytes, unit: _Unit) -> bytes | list[bytes]:
    return text if unit == "BYTE" else _CHARACTER.findall(text)


def _casing(name: str, method: str) -> None:
    @op(name)
    def run(x: Strings, *, encoding: Literal["", "utf-8"] = "") -> Strings:
        if not encoding:
            return _mapped(getattr(bytes, method), x)
        # TensorFlow hands each to a library that stops at a zero byte.
        texts = (each.partition(b"\0")[0].decode(errors="replace") for each in items_of(x))
        return strings((getattr(each, method)().encode() for each in texts), x.shape)


_casing("StringLower", "lower")
_casing("StringUpper", "upper")


@op("StringStrip")
def strip(x: Strings) -> Strings:
    return _mapped(bytes.strip, x)


@op("StringJoin")
def join(*parts: Strings, separator: str = "") -> Strings:
    if len({each.shape for each in parts if each.ndim}) > 1:
        raise ValueError(f"the shapes differ: {[list(each.shape) for each in parts]}")
    given = np.broadcast_arrays(*parts)
    rows = zip(*map(items_of, given), strict=True)
    return strings(map(as_bytes(separator).join, rows), given[0].shape)


@op("ReduceJoin")
def reduce_join(
    x: Strings, axes: Tensor, *, keep_dims: bool = False, separator: str = ""
) -> Strings:
    """Join strings along some axes, of which the first varies fastest."""
    joined = [axis_of(axis, x.ndim) for axis in reversed(integers(axes))]
    kept = [axis for axis in range(x.ndim) if axis not in joined]
    shape = [1 if axis in joined else size for axis, size in enumerate(x.shape)]
    count = int(np.prod(shape))
    rows = x.transpose(kept + joined).reshape(count, x.size // max(count, 1)).tolist()
    return strings(
        map(as_bytes(separator).join, rows), shape if keep_dims else [shape[i] for i in kept]
    )


@op("UnsortedSegmentJoin")
def join_segments(x: Strings, ids: Tensor, count: Tensor, *, separator: str = "") -> Strings:
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"the shape {list(x.shape)} does not start with {list(ids.shape)}")
    shape = int(count), *x.shape[ids.ndim :]
    width = int(np.prod(shape[1:]))
    joined, glue = np.full((shape[0], width), b"", object), as_bytes(separator)
    for segment, row in zip(items_of(ids), x.reshape(ids.numel(), width).tolist(), strict=True):
        if not 0 <= segment < shape[0]:
            raise IndexError(f"the segment {segment} is not in [0, {shape[0]})")
        for column, text in enumerate(row):  # no separator follows an empty start
            joined[segment, column] += (glue if joined[segment, column] else b"") + text
    return joined.reshape(shape)


@op("StringSplit")
def split_at_any(
    x: Strings, delimiters: Strings, *, skip_empty: bool = True
) -> tuple[Tensor, Strings, Tensor]:
    """Split at each of the delimiter's bytes. Without any, split into bytes."""
    if not (given := delimiters.item()):
        return _sparse(x, re.compile(b".", re.DOTALL).findall)
    split = re.compile(b"[%s]" % re.escape(given)).split
    return _sparse(x, lambda text: [w for w in split(text) if w or (text and not skip_empty)])


@op("StringSplitV2")
def split(x: Strings, separator: Strings, *, maxsplit: int = -1) -> tuple[Tensor, Strings, Tensor]:
    """Split at the whole separator. Without one, split at runs of white space."""
    given = separator.item() or None

    def parts(text: bytes) -> list[bytes]:
        found = text.split(given, maxsplit) if maxsplit else [text]
        return found + [b""] * (given is None and len(found) == maxsplit > 0)  # an empty rest

    return _sparse(x, parts)


def _sparse(x: Strings, split: Callable[[bytes], list[bytes]]) -> tuple[Tensor, Strings, Tensor]:
    if x.ndim != 1:
        raise ValueError(f"the strings must be a vector, not of shape {list(x.shape)}")
    rows = list(map(split, x.tolist()))
    indices, shape = sparse_layout(np.fromiter(map(len, rows), np.int64, len(rows)))
    return indices, strings(itertools.chain.from_iterable(rows), [len(indices)]), shape


def _rows(values: Value, splits: Tensor) -> list[list[Any]]:
    items = iter(items_of(values))
    return [list(itertools.islice(items, n)) for n in row_lengths(splits, len(values)).tolist()]


@op("StringNGrams")
def ngrams(
    words: Strings,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: tuple[int, ...],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> tuple[Strings, Tensor]:
    """Each row's n-grams, a width at a time. A negative `pad_width` pads as far as there is use."""
    if not 0 < min(ngram_widths, default=1) <= max(ngram_widths, default=1) <= _WIDEST:
        raise ValueError(f"n-grams cannot have the widths {list(ngram_widths)}")
    glue, left, right = map(as_bytes, (separator, left_pad, right_pad))
    rows = []
    for row in _rows(words, splits):
        made = []
        for width in ngram_widths if len(words) else ():
            margin = width - 1 if pad_width < 0 else min(pad_width, width - 1)
            padded = [left] * margin + row + [right] * margin
            made += [glue.join(padded[at : at + width]) for at in range(len(padded) - width + 1)]
        if preserve_short_sequences and row and not made:
            margin = min(max(pad_width, 0), _WIDEST)
            made = [glue.join([left] * margin + row + [right] * margin)]
        rows.append(made)
    counts = list(map(len, rows))
    return strings(itertools.chain(*rows), [sum(counts)]), row_splits(counts, splits.dtype)


_Errors = Literal["replace", "ignore", "strict"]
_Utf8 = Literal["UTF-8", "utf-8", "utf8", "UTF8"]


@op("UnicodeDecode")
def decode_unicode(
    x: Strings,
    *,
    input_encoding: _Utf8,
    errors: _Errors = "replace",
    replacement_char: Literal[0xFFFD] = 0xFFFD,
    replace_control_characters: Literal[False] = False,
    Tsplits: torch.dtype = torch.int64,
) -> tuple[Tensor, Tensor]:
    texts = [each.decode(errors=errors) for each in items_of(x)]
    points = np.frombuffer(bytearray("".join(texts), "utf-32-le"), "<i4")
    return row_splits(list(map(len, texts)), Tsplits), torch.from_numpy(points)


@op("UnicodeEncode")
def encode_unicode(
    points: Tensor,
    splits: Tensor,
    *,
    output_encoding: _Utf8,
    errors: Literal["replace", "strict"] = "replace",
    replacement_char: Literal[0xFFFD] = 0xFFFD,
) -> Strings:
    rows = _rows(points, splits)
    texts = (np.array(row, "<i4").tobytes().decode("utf-32-le", errors) for row in rows)
    return strings(map(str.encode, texts), [len(rows)])


@functools.lru_cache(256)
def _compiled(pattern: bytes) -> Any:
    """A pattern in RE2, TensorFlow's own engine, whose syntax and classes are not Python's."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"{pattern[:80]!r} is no regular expression: {error}") from None


@op("RegexFullMatch")
def full_match(x: Strings, pattern: Strings) -> Tensor:
    found = map(_compiled(pattern.item()).fullmatch, items_of(x))
    return _numbers((each is not None for each in found), x, torch.bool)


@op("StaticRegexFullMatch")
def full_match_static(x: Strings, *, pattern: str) -> Tensor:
    return full_match(x, strings([as_bytes(pattern)], ()))


@op("RegexReplace")
def replace(
    x: Strings, pattern: Strings, rewrite: Strings, *, replace_global: bool = True
) -> Strings:
    """Replace matches by `rewrite`, in which a backslash and a digit stand for a group."""
    matches = _compiled(pattern.item()).finditer
    pieces = re.split(rb"\\([0-9\\])", rewrite.item())  # text, escape, text and so on

    def change(text: bytes) -> bytes:
        parts, done = [], None
        for match in itertools.islice(matches(text), None if replace_global else 1):
            start, end = match.span()
            # RE2 allows no empty match right after another match, or within a character.
            if start == end and (start == done or b"\x80" <= text[end : end + 1] < b"\xc0"):
                continue
            parts.append(text[done or 0 : start])
            for place, piece in enumerate(pieces):
                is_group = place % 2 and piece.isdigit()
                parts.append(match.group(int(piece)) or b"" if is_group else piece)
            done = end
        return b"".join([*parts, text[done or 0 :]])

    return _mapped(change, x)


@op("StaticRegexReplace")
def replace_static(
    x: Strings, *, pattern: str, rewrite: str, replace_global: bool = True
) -> Strings:
    given = (strings([as_bytes(each)], ()) for each in (pattern, rewrite))
    return replace(x, *given, replace_global=replace_global)
