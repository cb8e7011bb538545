"""Numbers in 8 bits each, in plain torch, which every back end must match to the bit.

A block is up to 64 neighbours in a row. Its codes are a small floating-point format of its own:
the octaves from its largest magnitude down to its *knee* have `2**digits` levels each, and each
octave below the knee has one. The closer together its magnitudes are, the more digits it has.

| A block with | Zero | Below the knee | From the knee up | Infinity, NaN | Sign |
|---|---|---|---|---|---|
| No negative number | 0 | 1 to 60 | 61 to 253 | 254, 255 | |
| Some | 0 | 1 to 28 | 29 to 125 | 126, 127 | 128 |

A block's scale is a bfloat16 with the knee's exponent, and with its `Format` in the last bits.
Every level is a bfloat16 number too. So coding needs only integer arithmetic, and a number that has
not changed is not rounded again, unless its block now needs coarser levels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from stepwell.kernels import layout, rounding

_Int = TypeVar("_Int", int, Tensor)

BLOCK = 64
CODE_DTYPE, SCALE_DTYPE = torch.uint8, torch.bfloat16

FRACTION = 7  # bfloat16's bits after the point
INFINITY, NAN, SIGN = 0x7F80, 0x7FC0, 0x8000
HIGHEST_CODE, FINE_LEVELS = 255, 192  # of a block without signs
FEWEST_DIGITS = 3
# A block has one more digit for each of these that the difference of its exponents stays below.
# Signed numbers pass through zero, so their smallest are let fall below the knee.
UNSIGNED_SPANS, SIGNED_SPAN = (12, 6, 3), 10
NOT_FINITE = 8  # set in the scale of a block that holds infinity or NaN
# A block draws this many random words. Each gives four elements a byte, and a shared half-word.
WORDS_DRAWN = BLOCK // 4

_PIECE = 1 << 18  # elements at a time, which bounds the temporaries


class Format(NamedTuple, Generic[_Int]):
    """The layout of one block's codes, or with tensors, of many blocks'."""

    signed: _Int  # 0 or 1
    digits: _Int

    @classmethod
    def of_scale(cls, scale: _Int) -> Self:
        return cls(scale >> 2 & 1, FEWEST_DIGITS + (scale & 3))

    @classmethod
    def of_span(cls, signed: _Int, span: _Int) -> Self:
        """`span` is the largest exponent in the block, less the smallest."""
        more = signed * (span < SIGNED_SPAN)
        for limit in UNSIGNED_SPANS:
            more = more + (1 - signed) * (span < limit)
        return cls(signed, FEWEST_DIGITS + more)

    @property
    def bits(self) -> _Int:
        return self.digits - FEWEST_DIGITS | self.signed << 2

    @property
    def highest_level(self) -> _Int:
        return HIGHEST_CODE >> self.signed

    @property
    def knee_level(self) -> _Int:
        return (HIGHEST_CODE - FINE_LEVELS >> self.signed) - 2

    @property
    def least_level(self) -> _Int:
        """Of a number that is not zero. Without signs it may be a divisor, so it never vanishes."""
        return 1 - self.signed

    @property
    def fine_octaves(self) -> _Int:
        return FINE_LEVELS >> self.signed >> self.digits


def scales_name(name: str) -> str:
    """What a job calls the scales of the codes that it calls `name`."""
    return f"{name}:scales"


def row_width(tensor: Tensor) -> int:
    """The length of the stretches of memory that are each cut into blocks."""
    if (axis := _inner_axis(tensor)) is not None:
        return tensor.shape[axis]
    return math.prod(tensor.shape[1:]) if tensor.dim() > 1 else tensor.numel()


def empty_scales(tensor: Tensor) -> Tensor:
    """Room for the scales of codes that are laid out as `tensor` is.

    A row is all that follows the first dimension, or all of a vector. In another order than the
    usual, such as channels-last, it is the innermost dimension. The scales' shape tells which.
    """
    shape, blocks = list(tensor.shape), -(-row_width(tensor) // BLOCK)
    if (axis := _inner_axis(tensor)) is None:
        return tensor.new_empty([*shape[:-1][:1], blocks], dtype=SCALE_DTYPE)
    shape[axis] = blocks
    return torch.empty_permuted(shape, _order(tensor), dtype=SCALE_DTYPE, device=tensor.device)


def belong_together(codes: Tensor, scales: Tensor) -> bool:
    """Whether these have the dtypes and shapes of codes and of their scales, in any layout."""
    if (codes.dtype, scales.dtype) != (CODE_DTYPE, SCALE_DTYPE) or not codes.dim():
        return False
    shapes = [
        (*codes.shape[:axis], -(-size // BLOCK), *codes.shape[axis + 1 :])
        for axis, size in enumerate(codes.shape)
    ]
    return _is_by_rows(codes, scales) or scales.shape in shapes


def fit(codes: Tensor, scales: Tensor) -> bool:
    """Whether `scales` is laid out as `empty_scales` has it, which the kernels rely on."""
    wanted = empty_scales(torch.empty_like(codes, device="meta"))
    alike = scales.shape == wanted.shape and layout.same_order(scales, wanted)
    return alike and layout.is_plain(scales)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 numbers that these stand for."""
    order = _order_of_blocks(codes, scales)
    numbers = torch.empty_permuted(codes.shape, order, dtype=torch.float32, device=codes.device)
    matrix, codes, scales = _as_matrices(numbers, codes, scales)
    for rows, columns, blocks in _pieces(*codes.shape):
        piece = matrix[rows, columns].view(torch.int32)
        scale = scales.view(torch.int16)[rows, blocks, None].int()
        words = _decode(_in_blocks(codes[rows, columns]), scale)
        piece.copy_((words << 16).flatten(1)[:, : piece.shape[1]])
    return numbers


def encode(
    numbers: Tensor,
    codes: Tensor,
    scales: Tensor,
    key: int | None = None,
    rows: Tensor | None = None,
) -> None:
    """Write `numbers` into `codes` and `scales`, which are laid out as `empty_scales` has it.

    With the `key` of some random bits, each number takes one of its two neighbouring levels, with
    itself as the mean. Otherwise it takes the nearer. `rows` says which of a table's these are.
    """
    numbers, codes, scales = _as_matrices(numbers, codes, scales)
    if rows is None:
        rows = torch.arange(len(codes), device=codes.device)
    for some, columns, blocks in _pieces(*codes.shape):
        piece = numbers[some, columns].to(codes.device, torch.float32)
        bits = _in_blocks(torch.where(piece.isnan(), NAN << 16, piece.view(torch.int32)))
        noise: tuple[Tensor, Tensor] | tuple[int, int] = 1 << 15, 1 << FRACTION - 1
        if key is not None:
            noise = _noise(key + columns.start + rows[some] * codes.shape[1], bits.shape[1])
        coded, scale = _encode(bits + noise[0] >> 16, noise[1])
        codes[some, columns] = coded.flatten(1)[:, : piece.shape[1]].to(CODE_DTYPE)
        scales.view(torch.int16)[some, blocks] = scale[..., 0].short()


def _decode(codes: Tensor, scale: Tensor) -> Tensor:
    form, knee = Format.of_scale(scale), scale & INFINITY
    level = codes & form.highest_level
    above_knee = level - form.knee_level << FRACTION
    size = knee + torch.minimum(above_knee, above_knee >> form.digits)
    size = torch.where(level == form.highest_level - 1, INFINITY, size)
    size = torch.where(level == form.highest_level, NAN, size)
    return torch.where(level == 0, 0, size) | codes - level << 8


def _encode(words: Tensor, noise: Tensor | int) -> tuple[Tensor, Tensor]:
    """`words` are the bits of bfloat16 numbers, with their signs extended."""
    size, negative = words & SIGN - 1, (words < 0).int()
    finite = size < INFINITY
    top = torch.where(finite, size, 0).amax(-1, keepdim=True) >> FRACTION
    bottom = torch.where(size == 0, SIGN, size).amin(-1, keepdim=True) >> FRACTION
    form = Format.of_span(negative.amax(-1, keepdim=True), top - bottom)
    knee = (top + 1 - form.fine_octaves).clamp_min(0) << FRACTION

    above_knee = size - knee
    position = torch.where(above_knee > 0, above_knee << form.digits, above_knee)
    level = torch.maximum((position + noise >> FRACTION) + form.knee_level, form.least_level)
    level = torch.where(finite, level, form.highest_level - (size == INFINITY).int())
    scale = knee | form.bits | ~finite.all(-1, keepdim=True) * NOT_FINITE
    return torch.where(size == 0, 0, level) | negative << 7, scale


def _noise(keys: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """16 bits to round each element to bfloat16 with, and 7 to round that to a level."""
    places = torch.arange(blocks * BLOCK, device=keys.device).view(blocks, BLOCK)
    words = rounding.random_bits(keys[:, None, None], places[:, :WORDS_DRAWN])
    halves = (rounding.times(words, rounding.SCATTER) >> 16).int()
    sevens = torch.stack([(words >> shift & 0x7F).int() for shift in (1, 9, 17, 25)], -1)
    return halves.repeat(1, 1, BLOCK // WORDS_DRAWN), sevens.flatten(2)


def _inner_axis(tensor: Tensor) -> int | None:
    if tensor.is_contiguous() or not layout.is_dense(tensor):
        return None
    return _order(tensor)[-1]


def _order(tensor: Tensor) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost."""
    return sorted(
        range(tensor.dim()), key=lambda dim: (tensor.shape[dim] > 1, -tensor.stride()[dim])
    )


def _is_by_rows(codes: Tensor, scales: Tensor) -> bool:
    height = codes.shape[:-1][:1]
    return scales.shape == (*height, -(-math.prod(codes.shape[len(height) :]) // BLOCK))


def _order_of_blocks(codes: Tensor, scales: Tensor) -> list[int]:
    if _is_by_rows(codes, scales):
        return list(range(codes.dim()))
    return sorted(_order(codes), key=lambda dim: codes.shape[dim] != scales.shape[dim])


def _as_matrices(numbers: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With one row of blocks in each row. They are views, where the layout allows."""
    if _is_by_rows(codes, scales):
        width = math.prod(codes.shape[scales.dim() - 1 :])
    else:
        order = _order_of_blocks(codes, scales)
        numbers, codes, scales = (each.permute(order) for each in (numbers, codes, scales))
        width = codes.shape[-1]
    height = math.prod(scales.shape[:-1])
    scales = scales.reshape(height, scales.shape[-1])
    return numbers.reshape(height, width), codes.reshape(height, width), scales


def _in_blocks(matrix: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(matrix.int(), (0, -matrix.shape[1] % BLOCK))
    return padded.reshape(len(matrix), -1, BLOCK)


def _pieces(height: int, width: int) -> Iterator[tuple[slice, slice, slice]]:
    """Rows, columns, and the columns' blocks."""
    rows = max(1, _PIECE // max(BLOCK, width))
    for top in range(0, height, rows):
        for left in range(0, width, _PIECE):
            blocks = slice(left // BLOCK, (left + _PIECE) // BLOCK)
            yield slice(top, top + rows), slice(left, left + _PIECE), blocks
