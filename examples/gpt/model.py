"""A GPT that reads bytes, with rotary positions and normalised queries and keys; and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 256
PADDING = -100  # a target that does not count


def rotated(x: Tensor) -> Tensor:
    """With each pair of channels turned by an angle that grows with the position."""
    length, pairs = x.size(-2), x.size(-1) // 2
    speeds = torch.logspace(0, -3, pairs, device=x.device)
    angles = torch.arange(length, device=x.device)[:, None] * speeds
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return x * torch.cat([cos, cos], -1) + x.roll(pairs, -1) * torch.cat([-sin, sin], -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        queries_and_keys, values = qkv.permute(2, 0, 3, 1, 4).split([2, 1])
        queries, keys = rotated(F.layer_norm(queries_and_keys, qkv.shape[-1:]))
        attended = F.scaled_dot_product_attention(queries, keys, values[0], is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, width: int = 128, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for param in self.parameters():
            if param.dim() > 1:
                nn.init.normal_(param, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.blocks(self.tokens(tokens))))


def loss(model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy of a batch's bytes, and how many they are."""
    tokens, targets = batch
    logits = model(tokens).flatten(0, 1).float()  # the model may be bfloat16
    mean = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING)
    return mean, (targets != PADDING).sum()


@torch.no_grad()
def evaluate(model: nn.Module, batches: list[list[Tensor]]) -> dict[str, float]:
    """The cross-entropy of all the batches' bytes, in nats."""
    means, counts = zip(*(loss(model, batch) for batch in batches), strict=True)
    return {"loss": float(torch.stack(means) @ torch.stack(counts).float() / sum(counts))}
