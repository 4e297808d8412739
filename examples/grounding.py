"""Grounding: given an image and a name such as "door", predict the box of that thing.

    gbc-webmix demo demo
    python examples/grounding.py demo

The model is a tiny stand-in for yours. It attends to the places that match the name, and reads a box off them.
"""

import sys
import zlib

import torch
from torch import nn

import gbc_webmix

SIDE, STRIDE, WIDTH, VOCABULARY = 128, 8, 64, 4096


class Grounder(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, WIDTH, STRIDE, STRIDE), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3, 1, 1))
        self.name = nn.Embedding(VOCABULARY, WIDTH)
        self.size = nn.Linear(WIDTH, 2)
        middles = torch.arange(STRIDE / 2, SIDE, STRIDE) / SIDE
        self.register_buffer("places", torch.cartesian_prod(middles, middles).flip(1))  # x and y of each cell

    def forward(self, images, names):
        """Left, top, right and bottom for each name, in fractions of the image."""
        queries = self.name(names)
        attention = (queries @ self.vision(images / 127.5 - 1).flatten(2) / WIDTH**0.5).softmax(-1)
        centres, halves = attention @ self.places, self.size(queries).sigmoid() / 4
        return torch.cat([centres - halves, centres + halves], -1)


def loss_of(model, batch):
    mask = batch["box_mask"]
    names = torch.zeros(mask.shape, dtype=torch.long)
    names[mask] = torch.tensor([zlib.crc32(name.encode()) % VOCABULARY for row in batch["names"] for name in row])
    return nn.functional.l1_loss(model(batch["image"], names)[mask], batch["boxes"][mask] / SIDE)


def main(source, epochs=20):
    torch.manual_seed(0)
    model = Grounder()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    train = gbc_webmix.loader(source, batch_size=8, size=SIDE, crop="random", flip=True, prompt=None)
    for epoch in range(epochs):
        for batch in train:
            loss = loss_of(model, batch)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    val = gbc_webmix.loader(source, split="val", size=SIDE, shuffle=False, prompt=None)
    with torch.no_grad():
        errors = [SIDE * loss_of(model, batch).item() for batch in val]
    print(f"On val, a box's side is off by {sum(errors) / len(errors):.1f} of {SIDE} pixels.")


if __name__ == "__main__":
    main(sys.argv[1])
