"""tf.train's savers, by name and by object, and its graph files.

The rest of `v1` uses `saver`, `graph_export` and `gathering`.
"""
