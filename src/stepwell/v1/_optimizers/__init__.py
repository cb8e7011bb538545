"""tf.train's optimizers, decays and gradient functions, as adapters over `stepwell.optim`.

The rest of `v1` uses `base`, `adam_powers` and `sync_replicas`.
"""
