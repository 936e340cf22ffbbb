"""A small transformer, trained the same way alone or across ranks."""

import torch
from torch import nn

WORDS, WIDTH, LENGTH, BATCH, STEPS = 32, 32, 8, 12, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.feed = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.attend(self.norm(x)).chunk(3, -1)
        x = x + (query @ key.mT / WIDTH**0.5).softmax(-1) @ value
        return x + self.feed(x)


def model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.Linear(WIDTH, WORDS)).to(
        device
    )


def losses(network, device, rank=0, size=1):
    """Trains on this rank's share of each batch, and returns its loss at each step."""
    data = torch.Generator().manual_seed(1)
    curve = []
    for _ in range(STEPS):
        words = torch.randint(WORDS, (BATCH, LENGTH), generator=data)[rank::size].to(device)
        loss = nn.functional.cross_entropy(network(words).flatten(0, 1), words.flatten())
        loss.backward()
        # By hand, since torch.optim takes seconds to import.
        with torch.no_grad():
            for weight in network.parameters():
                weight -= 0.3 * weight.grad
                weight.grad = None
        curve.append(loss.detach())
    return torch.stack(curve)
