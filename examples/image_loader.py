"""Trains a small classifier on images that `DataLoader` workers read and Peerlane delivers."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import peerlane as pl
from peerlane.integrations.torch import collate, prefetch

COUNT, SIDE, COLOURS = 512, 64, 3


def paint(folder: Path) -> None:
    """Noise, tinted red, green or blue. The tint is the label, and is in the file's name."""
    rng = np.random.default_rng(0)
    for number in range(COUNT):
        image, tint = rng.integers(192, size=(COLOURS, SIDE, SIDE), dtype="uint8"), number % COLOURS
        image[tint] += 64
        np.save(folder / f"{tint}-{number}.npy", image)


class Images(Dataset):
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*.npy"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict:
        return {"image": np.load(self.files[index]), "label": int(self.files[index].name[0])}


def train(images: Images, device: str) -> float:
    loader = DataLoader(
        images,
        batch_size=64,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
        multiprocessing_context=pl.get_context(),  # batches travel through a Peerlane queue,
        collate_fn=collate,  # and are stacked in its memory
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(COLOURS, COLOURS))
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1)
    for epoch in range(3):
        right = 0
        for batch in prefetch(loader, device):  # the next batch moves while this one is used
            scores = model(batch["image"] / 128 - 1)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["label"]).backward()
            optimizer.step()
            right += int((scores.argmax(1) == batch["label"]).sum())
        print(f"epoch {epoch + 1} on {device}: {right} of {len(images)} right")
    return right / len(images)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        paint(Path(folder))
        accuracy = train(Images(Path(folder)), "cuda:0" if torch.cuda.is_available() else "cpu")
    assert accuracy > 0.95, "images and labels have come apart"
