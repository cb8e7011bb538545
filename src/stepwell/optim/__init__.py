"""Optimizers whose whole step, from clipping to the weight average, is one pass over memory.

Other packages use `_interface`, which is the one way to an optimizer's own state, and
`_named_slots`, which keeps slots under TensorFlow's names.
"""

from stepwell.optim import rules
from stepwell.optim._adadelta import Adadelta
from stepwell.optim._adafactor import Adafactor
from stepwell.optim._adagrad import Adagrad
from stepwell.optim._adagrad_da import AdagradDA
from stepwell.optim._adam import Adam, AdamW
from stepwell.optim._base import FusedOptimizer
from stepwell.optim._ftrl import Ftrl
from stepwell.optim._lamb import LAMB
from stepwell.optim._lars import LARS
from stepwell.optim._lion import Lion
from stepwell.optim._moving_average import ExponentialMovingAverage
from stepwell.optim._muon import Muon
from stepwell.optim._muon_groups import muon_groups
from stepwell.optim._proximal_adagrad import ProximalAdagrad
from stepwell.optim._proximal_sgd import ProximalSGD
from stepwell.optim._rmsprop import RMSprop
from stepwell.optim._sgd import SGD
from stepwell.optim._sparse_adam import SparseAdam

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "AdagradDA",
    "Adam",
    "AdamW",
    "ExponentialMovingAverage",
    "Ftrl",
    "FusedOptimizer",
    "Lion",
    "Muon",
    "ProximalAdagrad",
    "ProximalSGD",
    "RMSprop",
    "SparseAdam",
    "muon_groups",
    "rules",
]
