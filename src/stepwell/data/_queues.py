"""Only pickles of earlier releases import this. The queues are in `v1/_queues/`."""

from stepwell._moved import alias_modules

_NOW_IN_V1 = "buffer components ops philox placeholder producers queue runner"

alias_modules("stepwell", {"data._queues.coordinator": "data._coordinator"})
alias_modules("stepwell", {f"data._queues.{n}": f"v1._queues.{n}" for n in _NOW_IN_V1.split()})
