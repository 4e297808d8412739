"""A captioner that writes an image's whole graph as prompt text, scored by the dataset's benchmark.

    gbc-webmix demo demo
    python examples/captioner.py demo predictions.jsonl

The model is a tiny stand-in for yours, with one token for each word, number or sign. Scoring needs the extra `eval`.
"""

import json
import re
import sys

import torch
from torch import nn

import gbc_webmix

SIZE, WIDTH, BUDGET = (48, 32), 128, 300
START, END, UNKNOWN = range(3)


def tokens(text):
    return re.findall(r" ?\w+|.", text, re.DOTALL)


class Captioner(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.GELU(), nn.Flatten(), nn.Linear(8 * 6 * 4, WIDTH))
        self.embed, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.decoder = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, images, ids, state=None):
        hidden, state = self.decoder(self.embed(ids) + self.vision(images / 127.5 - 1)[:, None], state)
        return self.head(hidden), state

    @torch.no_grad()
    def write(self, image):
        ids, state = [START], None
        while ids[-1] != END and len(ids) <= BUDGET:
            scores, state = self(image, torch.tensor([ids[-1:]]), state)
            ids.append(int(scores.argmax()))
        return ids


def main(source, predictions, epochs=50):
    torch.manual_seed(0)
    style = {
        "space": "relative",
        "scale": 20,
        "captions": ["short"],
        "budget": BUDGET,
        "measure": lambda text: len(tokens(text)),
    }
    whole_images = {"size": SIZE, "crop": "squash", "num_workers": 0}  # the benchmark's boxes are not those of a crop
    batches = gbc_webmix.loader(source, batch_size=4, prompt=style, **whole_images)
    words = ["", "", "", *sorted({word for batch in batches for text in batch["prompt"] for word in tokens(text)})]
    numbers = {word: number for number, word in enumerate(words)}
    model = Captioner(len(words))
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2)
    for epoch in range(epochs):
        for batch in batches:
            texts = [[START, *(numbers.get(word, UNKNOWN) for word in tokens(text)), END] for text in batch["prompt"]]
            ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=START)
            scores, _ = model(batch["image"], ids[:, :-1])
            loss = nn.functional.cross_entropy(scores.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=START)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    with open(predictions, "w", encoding="utf-8") as lines:
        for batch in gbc_webmix.loader(source, split="val", shuffle=False, prompt=None, **whole_images):
            for key, image in zip(batch["key"], batch["image"], strict=True):
                text = "".join(words[number] for number in model.write(image[None]))
                print(json.dumps({"key": key, "prompt": text}), file=lines)
    report = gbc_webmix.score(source, predictions, split="val", salvage=True)  # a young model makes slips
    print(f"Structure score {report.structure.score:.3f} on {report.images} images, {report.unparsed} unparsed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
