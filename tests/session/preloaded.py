"""What the fork server does once, so that no child has to. Nothing here may start a thread."""

import gc
import importlib

import torch

import stepwell as sw
from stepwell.kernels.rows import distinct_rows

MODULES = """
    functorch.compile psutil pytest s3fs torch._dynamo torch.distributed.fsdp
    torch.distributed.run
    stepwell.distributed._launch.launcher stepwell.distributed._saving.writers
    stepwell.distributed._servers.strategy stepwell.distributed._strategy
    stepwell.summary stepwell.v1
    tests.helpers tests.session.runs
"""

for name in MODULES.split():
    importlib.import_module(name)

torch.set_num_threads(1)
distinct_rows(torch.ones(2, 2).to_sparse(1))  # else each rank of a group compiles this for itself

# The step that most programs here take. No backward pass, which would start threads for a GPU.
weight = torch.nn.Parameter(torch.ones(2))
weight.grad = torch.ones(2)
sw.optim.AdamW([weight], clip_norm=1.0, ema_decay=0.9).step()

gc.freeze()  # a child's collections would otherwise visit, and so copy, all that was loaded
