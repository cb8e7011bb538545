"""The session's name for `_compat.scaler`."""

from stepwell._compat.scaler import ShardScaler

__all__ = ["ShardScaler"]
