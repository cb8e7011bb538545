"""Cuts a folder of text files into pieces of bytes, of which a hundredth is held out."""

import re
import zlib
from pathlib import Path
from typing import Literal

import torch
from torch.utils.data import TensorDataset

_PADDING = -100
_END_OF_TEXT = re.compile(rb"^%?\s*$", flags=re.MULTILINE)  # a blank line, or fortune's "%"
_SHARES = {"test": range(1), "validation": range(1, 2), "train": range(2, 100)}


def pieces(
    folder: str, split: Literal["train", "validation", "test"] = "train", context: int = 64
) -> TensorDataset:
    """Pairs of bytes and of the bytes that follow them. Each text's last piece is padded."""
    rows = [
        list(text[start : start + context + 1])
        for text in _texts(Path(folder).expanduser())
        if zlib.crc32(text) % 100 in _SHARES[split]  # so a repeated text is never in two splits
        for start in range(0, len(text) - 1, context)
    ]
    if not rows:
        raise ValueError(
            f"{folder} has too little text for a {split} split. Give a folder of .txt files, or "
            "Debian's /usr/share/games/fortunes."
        )
    padded = torch.tensor([row + [_PADDING] * (context + 1 - len(row)) for row in rows])
    return TensorDataset(padded[:, :-1].clamp(min=0), padded[:, 1:])


def _texts(folder: Path) -> list[bytes]:
    """Each paragraph, between line ends and with its spaces made alike."""
    files = [path for path in sorted(folder.glob("*")) if path.suffix in ("", ".txt")]
    found = (t for path in files if path.is_file() for t in _END_OF_TEXT.split(path.read_bytes()))
    return [b"\n%s\n" % b" ".join(words) for text in found if (words := text.split())]
