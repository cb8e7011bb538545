"""The session's name for `_iterator`."""

from stepwell.data._iterator import END
from stepwell.data._iterator import ResumableIterator as Feed

__all__ = ["END", "Feed"]
