"""A GPT that reads bytes, and its loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 256
PADDING = -100  # a target that does not count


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
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(
        self, width: int = 128, layers: int = 2, heads: int = 4, context: int = 64
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for param in self.parameters():
            if param.dim() > 1:
                nn.init.normal_(param, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.size(1), device=tokens.device)
        return self.lm_head(self.norm(self.blocks(self.tokens(tokens) + self.positions(places))))


def loss(model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy of a batch's bytes, and how many they are."""
    tokens, targets = batch
    logits = model(tokens).flatten(0, 1)
    mean = F.cross_entropy(logits, targets.flatten(), ignore_index=PADDING)
    return mean, (targets != PADDING).sum()


@torch.no_grad()
def evaluate(model: nn.Module, batches: list[list[Tensor]]) -> dict[str, float]:
    """The cross-entropy of all the batches' bytes, in nats."""
    means, counts = zip(*(loss(model, batch) for batch in batches), strict=True)
    return {"loss": float(torch.stack(means) @ torch.stack(counts).float() / sum(counts))}
