import gzip
import struct

import torch


def write(folder):
    """A folder like Fashion-MNIST's, with 600 training and 200 test images.

    An image is its class's pattern of 4 x 4 blocks, under noise.
    """
    folder.mkdir()
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(2, (10, 7, 7), generator=generator).kron(torch.full((1, 4, 4), 128))
    for name, count in [("train", 600), ("t10k", 200)]:
        labels = torch.randperm(count, generator=generator) % 10
        images = patterns[labels] + torch.randint(128, (count, 28, 28), generator=generator)
        for kind, values in [("images-idx3", images), ("labels-idx1", labels)]:
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            data = gzip.compress(header + values.byte().numpy().tobytes(), compresslevel=1)
            (folder / f"{name}-{kind}-ubyte.gz").write_bytes(data)
    return folder
