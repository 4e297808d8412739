"""Region-text CLIP: pool a feature map inside each box, and match it with that region's caption.

    gbc-webmix demo demo
    python examples/region_clip.py demo

The encoders are tiny stand-ins for yours. With `torchrun`, wrap the model in DistributedDataParallel.
"""

import sys
import zlib

import torch
from torch import nn
from torch.nn import functional

import gbc_webmix

SIDE, STRIDE, WIDTH, VOCABULARY = 128, 8, 64, 4096


class RegionClip(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, WIDTH, STRIDE, STRIDE), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3, 1, 1))
        self.text = nn.EmbeddingBag(VOCABULARY, WIDTH)

    def regions(self, images, boxes):
        """The mean feature of the cells that each box touches."""
        features = self.vision(images / 127.5 - 1)
        starts = torch.arange(0, SIDE, STRIDE)
        left, top, right, bottom = boxes[..., None].unbind(2)
        rows, columns = (starts < bottom) & (starts + STRIDE > top), (starts < right) & (starts + STRIDE > left)
        cells = (rows[..., :, None] & columns[..., None, :]).float()
        return torch.einsum("bchw,bnhw->bnc", features, cells) / cells.sum((2, 3)).clamp(min=1)[..., None]

    def texts(self, texts):
        words = [[zlib.crc32(word.encode()) % VOCABULARY for word in text.lower().split()] for text in texts]
        offsets = torch.tensor([0, *map(len, words[:-1])]).cumsum(0)
        return self.text(torch.tensor([word for text in words for word in text]), offsets)


def main(source, epochs=20):
    torch.manual_seed(0)
    model = RegionClip()
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3)
    batches = gbc_webmix.loader(source, batch_size=8, size=SIDE, crop="random", prompt=None)
    for epoch in range(epochs):
        for batch in batches:
            # The mask picks the real boxes in the order of the flattened lists.
            regions = model.regions(batch["image"], batch["boxes"])[batch["box_mask"]]
            rows = zip(batch["region_captions"], batch["names"], strict=True)
            captions = [caption or name for row in rows for caption, name in zip(*row, strict=True)]
            distinct = sorted(set(captions))
            similarities = functional.normalize(regions) @ functional.normalize(model.texts(distinct)).T
            loss = functional.cross_entropy(10 * similarities, torch.tensor(list(map(distinct.index, captions))))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
