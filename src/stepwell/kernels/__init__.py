"""The private engine that turns element-wise rules into fused kernels. It knows no optimizer.

`values` and `settings` trace a rule, `program` cuts the trace into passes over memory, and `plan`
runs those passes on many tensors, through `cpu`, `cuda`, `batched` or the plain-torch `reference`.
All of it serves `optim`. Other packages use only `memory`, `rows` and the symbolic `values`.
"""
