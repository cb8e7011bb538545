"""TensorFlow 1's queues and runners, and the ops that they are made of.

`buffer` is the only place where threads wait for each other, and knows nothing of tensors.
`components` checks and stacks them, `queue` makes ops of the two, and `runner` repeats those ops.
`classes` and the `*_functions` modules give all that tf.train's signatures. The rest of `v1` uses
`ops` and `runner`.
"""
