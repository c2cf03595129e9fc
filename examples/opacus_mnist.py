"""A small CNN for MNIST, written for Opacus. Only its imports were changed.

    python examples/opacus_mnist.py MNIST

MNIST is a folder with the four gzipped IDX files, under their usual names.
"""

import argparse
import gzip
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.validators import ModuleValidator

DELTA = 1e-5


def read(folder, split):
    def values(kind, header):
        content = gzip.decompress(Path(folder, f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    images = values("images-idx3", 16).view(-1, 1, 28, 28)
    return TensorDataset(images / 127.5 - 1, values("labels-idx1", 8).long())


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 64, 4, stride=2), nn.BatchNorm2d(64), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(1024, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mnist")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--noise-multiplier", type=float, default=1.0)
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = DataLoader(read(options.mnist, "train"), options.batch_size, shuffle=True)
    test = DataLoader(read(options.mnist, "t10k"), 1000)
    model = ModuleValidator.fix(network()).to(device)  # BatchNorm becomes GroupNorm
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    engine = PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=options.noise_multiplier,
        max_grad_norm=1.0,
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)

    for epoch in range(1, options.epochs + 1):
        model.train()
        for images, digits in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images.to(device)), digits.to(device)).backward()
            optimizer.step()
        schedule.step()

        model.eval()
        with torch.no_grad():
            right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in test)
        print(
            f"Epoch {epoch}: test accuracy {right / len(test.dataset):.4f}, "
            f"ε = {engine.get_epsilon(DELTA):.3f} at δ = {DELTA}"
        )
    return model, engine


if __name__ == "__main__":
    main()
