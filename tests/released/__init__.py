"""What version 0.1.0 (commit 174b0e0) stored, which every later version must open and go on with.

`record.py` made the two archives with that commit. They are never to be recorded again, and the
programs and classes that they name are never to change.
"""

from pathlib import Path

RUNS = Path(__file__).with_name("runs-version-1.tar.xz")
PICKLES = Path(__file__).with_name("pickles-version-1.tar.xz")
