"""Small models and data, and federated averaging written out as a plain loop."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from hushgrad.federated import FederatedTraining

WIDE = 80


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def make_data(rows, seed=0, shape=(WIDE,)):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, *shape, generator=generator, dtype=torch.float64)
    return {"x": x, "y": torch.randint(3, (rows,), generator=generator)}


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make().double()


def mlp():
    """Its first two matrices are large enough to be kept factored, and its last is not."""
    layers = (nn.Linear(WIDE, 70), nn.ReLU(inplace=True), nn.Linear(70, 60), nn.Tanh())
    return nn.Sequential(*layers, nn.Linear(60, 3))


def owners_of(sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def trained(make, data, loss=loss_fn, **settings):
    model = seeded(make)
    private = {"epsilon", "noise_multiplier"} & set(settings)
    settings = {"rounds": 2, "lr": 0.1, **settings}
    settings |= {"accountant": "rdp"} if private else {"no_privacy": True}
    training = FederatedTraining(model, loss, data, **settings)
    return model, training, list(training)


def full_batch_update(model, data, rows, *, steps=1, lr=0.1, momentum=0, proximal=0):
    local, batch = copy.deepcopy(model), {key: value[rows] for key, value in data.items()}
    optimizer = torch.optim.SGD(local.parameters(), lr, momentum=momentum)
    for _ in range(steps):
        optimizer.zero_grad()
        moved = torch.cat([p.flatten() for p in local.parameters()]) - flat(model)
        (loss_fn(local, batch).mean() + proximal / 2 * moved.square().sum()).backward()
        optimizer.step()
    return flat(local) - flat(model)


def put(model, values):
    nn.utils.vector_to_parameters(values.clone(), model.parameters())
