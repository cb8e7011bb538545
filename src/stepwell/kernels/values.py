"""Symbolic values: running a rule on them records its arithmetic."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from stepwell._arguments import choice
from stepwell.kernels.extent import Extent

Operand: TypeAlias = "Value | float"

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
LOGIC = frozenset({"and", "or", "not"})
# These turn a whole tensor into one number.
NORMS = frozenset({"norm", "global_norm", "sum"})
# These leave a tensor in scratch space: sums along a dimension, or a function of whole matrices.
THROUGH_SCRATCH = frozenset({"total", "on_matrices"})
ENDS_PASS = NORMS | THROUGH_SCRATCH
MEAN_DIMS = {"rows": -1, "columns": -2, "all": None}  # the dimension that a mean runs along
# The names of the 0-d tensors that hold a whole parameter's sizes, by dimension.
SIZES = {None: "<elements>", 0: "<length>", -2: "<height>", -1: "<width>"}
_OF_ELEMENTS = frozenset(
    {"tensor", "as_stored", "random_bits", "on_matrices", "high_part", "low_byte"}
)


class Value:
    """One node of a trace.

    A value is either one number per tensor, computed in float64, or varies by element, row or
    column, and is computed in the tensors' precision. `1 - beta` is therefore exact, and costs
    nothing per element.
    """

    __slots__ = ("_extent", "args", "data", "op")
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators below
    __hash__ = object.__hash__

    def __init__(self, op: str, *args: Operand, data: Hashable = None) -> None:
        self.op = op
        self.args = tuple(map(as_value, args))
        self.data = data
        own = Extent.ELEMENT if op in _OF_ELEMENTS else Extent.TENSOR
        joined = () if op in NORMS else (arg._extent for arg in self.args)
        self._extent: Extent = functools.reduce(operator.or_, joined, own)
        conditions = len(args) if op in LOGIC else 1 if op == "where" else 0
        if any(arg.is_condition != (i < conditions) for i, arg in enumerate(self.args)):
            raise TypeError(
                f"'{op}' got a comparison for a number, or a number for a comparison. In a rule, "
                "comparisons combine with &, | and ~, and choose numbers with where()."
            )

    @property
    def per_element(self) -> bool:
        """Whether it varies within a tensor, instead of being one number for all of it."""
        return bool(self._extent)

    @property
    def is_condition(self) -> bool:
        """Whether it is the result of a comparison, instead of a number."""
        return self.op in COMPARISONS or self.op in LOGIC

    def __bool__(self) -> bool:
        raise TypeError(
            "A rule can branch only on a setting, or on its comparison with a fixed number. "
            "For anything else, use where(condition, a, b)."
        )

    def __add__(self, other: Operand) -> Value:
        return Value("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return Value("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return Value("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return Value("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return Value("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return Value("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return Value("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return Value("div", other, self)

    def __pow__(self, exponent: Operand) -> Value:
        # A general power does not vectorise, so the common ones are spelled out.
        if not isinstance(exponent, Value):
            if exponent in (-0.5, -1, -2):
                return 1 / self**-exponent
            if exponent == 0.5:
                return sqrt(self)
            if exponent in (1, 2):
                return self if exponent == 1 else self * self
        return Value("pow", self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return Value("pow", base, self)

    def __neg__(self) -> Value:
        return Value("neg", self)

    def __abs__(self) -> Value:
        return Value("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare("ge", other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self._compare("ne", other)

    def __and__(self, other: Value) -> Value:
        return Value("and", self, other)

    def __or__(self, other: Value) -> Value:
        return Value("or", self, other)

    def __invert__(self) -> Value:
        return Value("not", self)

    def _compare(self, op: str, other: Operand) -> Value:
        return Value(op, self, other)


def as_value(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, numbers.Real):
        # Kept as text, so that 0.0 and -0.0 stay apart and NaN equals itself.
        return Value("constant", data=repr(float(operand)))
    raise TypeError(f"A rule computes with its arguments and plain numbers, got {operand!r}")


def extent_of(value: Value) -> Extent:
    return value._extent


def _narrowed(value: Value, extent: Extent) -> Value:
    value._extent = extent
    return value


def tensor(name: str, extent: Extent = Extent.ELEMENT) -> Value:
    """The current element of the tensor called `name`."""
    return _narrowed(Value("tensor", data=name), extent)


def counter(name: str) -> Value:
    """The one number in the 0-d tensor called `name`."""
    return Value("counter", data=name)


def size(dim: int | None) -> Value:
    """The whole parameter's size along `dim`, or its number of elements. It compiles to data."""
    return counter(SIZES[dim])


def as_stored(x: Value, name: str) -> Value:
    """`x` as it will read back from the tensor called `name`, which may be narrower."""
    return Value("as_stored", x, data=name)


def random_key(seed: Value, step: Value, offset: Operand, draw: int) -> Value:
    """The key of a tensor's random bits, which depends on nothing but these whole numbers."""
    return Value("random_key", seed, step, offset, data=draw)


def random_bits(key: Value) -> Value:
    """32 bits for each element, which depend on nothing but its number and `key`."""
    return Value("random_bits", key)


def random_byte(key: Value) -> Value:
    """One whole number from 0 to 255."""
    return Value("random_byte", key)


def rounded(x: Value, name: str, bits: Value, half: int) -> Value:
    """Like `as_stored`, but to half precision it rounds at random, by one half of `bits`."""
    return Value("rounded", x, bits, data=(name, half))


def split(x: Value, noise: Operand, names: Sequence[str]) -> dict[str, Value]:
    """What to store in a bfloat16 tensor and in one or two of bytes: see `kernels.split`."""
    parts = zip(names, ("high_part", "low_byte", "low_byte"), (16, 8, 0), strict=False)
    return {name: Value(op, x, noise, data=(name, shift)) for name, op, shift in parts}


def total(x: Value, dim: int) -> Value:
    """The sums along `dim`, which is -1 or -2."""
    return _narrowed(Value("total", x, data=dim), extent_of(x).without(dim))


def global_norm(x: Value) -> Value:
    """The Euclidean norm of `x` over all the tensors of a step."""
    return Value("global_norm", x)


def norm(x: Value) -> Value:
    """The Euclidean norm of a value over its own tensor, summed in float64.

    Each level of norms costs one more pass over memory.

    Args:
        x: A value made from the weight, the gradient or a slot.

    Raises:
        TypeError: If `x` is only a setting or a number.
    """
    if not as_value(x).per_element:
        raise TypeError("norm() needs a value made from the weight, the gradient or a slot")
    return Value("norm", x)


def mean(x: Value, over: Literal["rows", "columns", "all"] = "all") -> Value:
    """The mean of each row of `x`, of each column, or of all of it.

    Rows and columns are those of the last two dimensions. The result broadcasts against the
    weight, and a slot that is assigned only such values is that small.

    Args:
        x: A value made from the weight, the gradient or a slot.
        over: `"rows"` gives one value for each row, `"columns"` one for each column, and `"all"`
            one for the tensor.

    Raises:
        ValueError: If `over` is none of the three.

    Example:
        >>> def rule(self, w, g, s, h):
        ...     s.square = 0.99 * s.square + 0.01 * mean(g * g, over="rows")
        ...     return w - h.lr * g / (sqrt(s.square) + 1e-8)
    """
    x, dim = as_value(x), MEAN_DIMS[choice("over", over, list(MEAN_DIMS))]
    extent = Extent.TENSOR if dim is None else extent_of(x).without(dim)
    return _narrowed(Value("mean", x, data=over), extent)


class SettingAt(NamedTuple):
    """Stands for a setting among a function's arguments."""

    position: int


def on_matrices(
    function: Callable[..., torch.Tensor],
    x: Value,
    /,
    *,
    dtype: torch.dtype | None = None,
    **arguments: Any,
) -> Value:
    """A function of `x` as a whole matrix, computed by torch between two fused passes.

    A parameter with more than two dimensions is a matrix with one row for each index of its
    first. Where ranks share a parameter, one of them gets its whole matrix.

    Args:
        function: Takes a tensor of shape (count, rows, columns), which stacks the matrices of
            several parameters, and returns one of that shape. It may overwrite its argument.
        x: A value made from the weight, the gradient or a slot.
        dtype: The dtype of the stack. By default it is float32, or float64 for such a parameter.
        **arguments: Passed to `function`: settings, which arrive as floats, fixed values, and
            tuples of either.

    Raises:
        TypeError: If an argument is computed from settings, or `dtype` is not a float type.

    Example:
        >>> def polar(matrices):
        ...     u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
        ...     return u @ vh
        >>> def rule(self, w, g, s, h):
        ...     return w - h.lr * on_matrices(polar, g)
    """
    if not callable(function):
        raise TypeError(f"on_matrices() takes a function and then a value, got {function!r} first")
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(
            "The dtype of on_matrices() must be torch.float32, torch.bfloat16, torch.float16 or "
            f"None, got {dtype!r}"
        )
    keywords = tuple((name, _argument(name, value)) for name, value in arguments.items())
    return Value("on_matrices", x, data=(function, keywords, dtype))


def _argument(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_argument(name, item) for item in value)
    if not isinstance(value, Value):
        return value
    if value.op != "setting":
        raise TypeError(
            f"The argument {name!r} of on_matrices() must be a setting or a fixed value. Pass the "
            "settings that it is made from, and compute it in the function."
        )
    return SettingAt(value.data)  # type: ignore[arg-type]


def sqrt(x: Operand) -> Value:
    """The square root.

    Args:
        x: A value of a rule, or a number.
    """
    return Value("sqrt", x)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Choose for each element. A NaN on the side that is not chosen does no harm.

    Args:
        condition: A comparison, or several that are combined with `&`, `|` and `~`.
        if_true: The value or number where it holds.
        if_false: The value or number elsewhere.
    """
    return Value("where", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Value:
    """The greater of the two, or NaN if either is NaN.

    Args:
        a: A value of a rule, or a number.
        b: Another.
    """
    a = as_value(a)
    return where((a > b) | (a != a), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The lesser of the two, or NaN if either is NaN.

    Args:
        a: A value of a rule, or a number.
        b: Another.
    """
    a = as_value(a)
    return where((a < b) | (a != a), a, b)


def sign(x: Value) -> Value:
    """-1, 0 or 1, or NaN if `x` is NaN.

    Args:
        x: A value of a rule.
    """
    return where(x > 0, 1, where(x < 0, -1, x))
