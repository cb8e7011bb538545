"""The two tables of 64-bit words through which Python talks to a kernel."""

from enum import IntEnum

STRIP = 256  # how many columns are summed side by side


class Block(IntEnum):
    """A kernel's only argument points to these words."""

    NEXT_CHUNK = 0  # threads take chunks by incrementing it
    CHUNK_COUNT = 1
    CHUNKS = 2
    ADDRESSES = 3  # each operand's address, by position
    GLOBAL_SQUARED_NORM = 4
    SUMS = 5  # one float64 for each chunk and sum
    CHUNKS_AT_ONCE = 6  # how many a thread takes


class Chunk(IntEnum):
    """A row of the chunk table: these words, then the position of each tensor of the pass."""

    START = 0  # in elements; in rows, of a compact tensor or a grid; or in strips of columns
    STOP = 1
    GATE = 2
    SETTINGS = 3
    SQUARED_NORMS = 4
    ROWS = 5
    ROW_WIDTH = 6
    HEIGHT = 7  # of a grid's matrices
