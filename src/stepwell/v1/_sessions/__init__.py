"""tf.train's monitored sessions, its supervisor and its hooks, on top of `stepwell.Session`."""
