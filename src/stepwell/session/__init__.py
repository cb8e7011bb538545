"""The training loop and its hooks.

`_session` is the public face, and chooses the parts that `_loop` runs. Other packages use
`Session`, `_hook_context`, `_retries`, `_signals` and `_precision`.
"""

from stepwell.session._session import Session

__all__ = ["Session"]
