"""Input for training: records, features, and the position of any data in a checkpoint.

Other packages use `_iterator` to draw batches, and `_choice`, `_parts`, `_passes` and `_epochs` to
learn what the user's data is made of.
"""

from stepwell.data._coordinator import Coordinator
from stepwell.data._features.hashing import hash_buckets, hash_cross
from stepwell.data._features.vocabulary import Vocabulary
from stepwell.data._records._dataset import TFRecordDataset
from stepwell.data._records._ragged import Ragged
from stepwell.data._records._reading import read_records
from stepwell.data._records._specs import FixedLen, VarLen
from stepwell.data._records._writer import TFRecordWriter
from stepwell.data._stateful import resume_from_state

__all__ = [
    "Coordinator",
    "FixedLen",
    "Ragged",
    "TFRecordDataset",
    "TFRecordWriter",
    "VarLen",
    "Vocabulary",
    "hash_buckets",
    "hash_cross",
    "read_records",
    "resume_from_state",
]
