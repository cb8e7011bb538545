import numpy as np

from tests.oracle.op_cases import TEXTS, Several, case, inf, nan, texts

NONE = texts([])
LINES = texts(["The cat, the  HAT!", "", " Grüße\taus Köln\n", "東京,,a,", ",", b"\xff\x00 x"])


def cases():
    for x in (TEXTS, LINES.reshape(2, 3), NONE, texts("É a ")):
        for op in ("StringLower", "StringUpper", "StringStrip", "StringLength"):
            yield case(op, x)
    for op in ("StringLower", "StringUpper"):
        yield case(op, TEXTS, encoding="utf-8")
    yield case("StringLength", TEXTS, unit="UTF8_CHAR")

    numbers = np.float32([0, -1.5, 1e-7, 123456.789, 1e20, inf, nan])
    for options in [{}, dict(precision=2), dict(scientific=True), dict(shortest=True, width=9)]:
        yield case("AsString", numbers, **options)
    yield case("AsString", np.int64([[-(2**63), 7]]))
    yield case("AsString", [3, -41], width=5, fill="0")
    yield case("AsString", [True, False])
    yield case("AsString", np.int32([]))
    yield case("AsString", TEXTS, width=4, release=2)
    for dtype in ("float32", "float64", "int32", "int64"):
        yield case("StringToNumber", texts(["12", " -3 ", "007"]), out_type=dtype)
    yield case("StringToNumber", texts(["1e3", ".5", "-inf", "NaN", "1e60"]))
    for wrong in ("", "é", "1_0", "1,5", "\u0661"):
        yield case("StringToNumber", texts([wrong]), fails=True)
    for wrong in ("1.5", "2147483648"):
        yield case("StringToNumber", texts([wrong]), out_type="int32", fails=True)
    raw = texts([b"\x01\x00\xff\x7f", "é12"])
    for dtype in ("uint8", "int16", "float32"):
        yield case("DecodeRaw", raw, out_type=dtype)
    yield case("DecodeRaw", raw, out_type="int16", little_endian=False)
    yield case("DecodeRaw", texts(["", ""]), out_type="int32")
    yield case("DecodeRaw", texts(["ab", "abc"]), out_type="uint8", fails=True)
    yield case("DecodeRaw", texts(["abc"]), out_type="int16", fails=True)

    for unit in ("BYTE", "UTF8_CHAR"):
        yield case("Substr", TEXTS, 0, 2, unit=unit)
        yield case("Substr", texts(["Grüße", "東京"]), [-2, 1], [5, 1], unit=unit)
        yield case("Substr", texts(["ab", ""]), 1, 1, unit=unit, fails=True)
    yield case("StringJoin", Several([TEXTS, texts("·"), TEXTS[::-1]]), separator="é")
    yield case("StringJoin", Several([NONE, NONE]))
    yield case("StringJoin", Several([TEXTS, TEXTS[:1]]), fails=True)
    for axes in (0, [-1], [1, 0], [0, 1], np.int32([])):
        yield case(
            "ReduceJoin", LINES.reshape(2, 3), axes, separator="|", keep_dims=np.ndim(axes) == 0
        )
    yield case("ReduceJoin", NONE.reshape(2, 0), 1)
    yield case("UnsortedSegmentJoin", LINES, [2, 0, 2, 0, 0, 3], 5, separator=" ")
    yield case("UnsortedSegmentJoin", LINES.reshape(3, 2), [1, 1, 0], 2)
    yield case("UnsortedSegmentJoin", LINES[:1], [2], 2, fails=True)

    for separator in ("", " ", ", ", ",", "ü"):
        for skip in (True, False):
            yield case("StringSplit", LINES, texts(separator), skip_empty=skip)
        for most in (-1, 0, 1):
            yield case("StringSplitV2", LINES, texts(separator), maxsplit=most)
    for op in ("StringSplit", "StringSplitV2"):
        yield case(op, NONE, texts(" "))
        yield case(op, LINES.reshape(2, 3), texts(" "), fails=True)
    for widths, pad, short in [
        ([1, 2], 0, False),
        ([3], 0, True),
        ([3], 1, False),
        ([2, 4], -1, 0),
    ]:
        options = dict(separator=" ", left_pad="<", right_pad="é", pad_width=pad)
        options.update(ngram_widths=widths, preserve_short_sequences=bool(short))
        yield case("StringNGrams", TEXTS, np.int64([0, 1, 1, len(TEXTS)]), **options, release=2)
        yield case("StringNGrams", NONE, np.int64([0, 0]), **options, release=2)

    for errors in ("replace", "ignore"):
        yield case("UnicodeDecode", LINES, input_encoding="UTF-8", errors=errors)
    yield case("UnicodeDecode", NONE, input_encoding="UTF-8")
    yield case("UnicodeDecode", LINES, input_encoding="UTF-8", errors="strict", fails=True)
    points, splits = [71, 252, 0x6771, 0x1F600, 0xD800, 0x110000], np.int64([0, 2, 2, 4, 6])
    yield case("UnicodeEncode", points, splits, output_encoding="UTF-8")
    yield case(
        "UnicodeEncode", points, splits, output_encoding="UTF-8", errors="strict", fails=True
    )

    lines = LINES[:-1]
    patterns = [(r"[[:punct:]]", ""), (r"\w+", r"<\0>"), (r"(\pL)(.)", r"\2\\\1"), ("x*", "-")]
    for pattern, rewrite in [*patterns, (r"\s*$", "."), ("^.", "é"), (r"\b", "|"), ("a|", "_")]:
        yield case("StaticRegexReplace", lines, pattern=pattern, rewrite=rewrite)
        yield case("RegexReplace", lines, texts(pattern), texts(rewrite), replace_global=False)
    for pattern in ("", ".*a.*", r"\p{Han}+.*"):
        yield case("StaticRegexFullMatch", lines, pattern=pattern)
        yield case("RegexFullMatch", lines, texts(pattern))
    yield case("StaticRegexReplace", NONE, pattern="a", rewrite="")
    yield case("RegexFullMatch", lines, texts("("), fails=True)

    for x in (TEXTS, NONE, texts("é"), np.arange(24).reshape(2, 3, 4), numbers, [True]):
        yield case("StringFormat", Several([x, 3]), template="é %s, %s", summarize=2, release=2)
    yield case("StringFormat", Several([np.arange(9)]), summarize=-1)
