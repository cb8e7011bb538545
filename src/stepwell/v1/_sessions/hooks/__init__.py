"""tf.train's hooks. They keep TensorFlow's timing, which differs from that of `stepwell.hooks`."""
