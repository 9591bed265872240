"""Prints the numbers that test_against_pytorch.py expects: python -m tests.core.by_pytorch

Each function trains with PyTorch, from the starting point that the test of its name uses.
"""

import torch
from torch import nn

from tests.core import test_against_pytorch as ours

X, y = torch.tensor(ours.X), torch.tensor(ours.y, dtype=torch.float64)[:, None]
loss = nn.BCEWithLogitsLoss()


def started_as(model, *layers):
    """PyTorch keeps a linear layer's weight transposed."""
    twin = nn.Sequential(*layers).double()
    for name, value in model.parameters().items():
        view(twin, name).copy_(torch.tensor(value))
    return twin


def view(twin, name):
    value = twin.get_parameter(name).data
    return value.t() if isinstance(twin[int(name[0])], nn.Linear) else value


def network():
    return started_as(ours.network(), nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))


def train(model, *optimizers, X=X):
    for _ in range(20):
        model.zero_grad()
        loss(model(X), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def clipping_with_accumulation():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for _ in range(20):
        model.zero_grad()
        for part in range(3):
            loss(model(X[part::3]), y[part::3]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


def adamw():
    model = network()
    return train(model, torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1))


def two_optimizers():
    model = network()
    first = torch.optim.SGD(model[0].parameters(), 0.3, momentum=0.5, nesterov=True)
    return train(model, first, torch.optim.Adam(model[2].parameters(), 0.02))


def layer_norm():
    model = started_as(ours.normalised(), nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 1))
    return train(model, torch.optim.SGD(model.parameters(), 0.1))


def embedding():
    model = started_as(ours.embedded(), nn.Embedding(4, 2), nn.Flatten(), nn.Linear(4, 1))
    return train(model, torch.optim.Adam(model.parameters(), 0.05), X=torch.tensor(ours.TOKENS))


def in_two_batches(loss, labels):
    model, labels = started_as(ours.three_outputs(), nn.Linear(2, 3)), torch.tensor(labels)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for rows in [slice(20), slice(20, None)] * 10:
        model.zero_grad()
        loss(model(X[rows]), labels[rows]).backward()
        optimizer.step()
    return model


WEIGHTS = torch.tensor(ours.WEIGHTS, dtype=torch.float64)


def pos_weight():
    return in_two_batches(nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), ours.SEVERAL * 1.0)


def class_weights():
    return in_two_batches(nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), ours.CLASSES)


def soft_labels():
    return in_two_batches(nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), ours.SOFT)


def rmsprop():
    model = network()
    return train(model, torch.optim.RMSprop(model.parameters(), 0.01))


if __name__ == "__main__":
    cases = [clipping_with_accumulation, adamw, two_optimizers, layer_norm, embedding]
    for case in [*cases, pos_weight, class_weights, soft_labels, rmsprop]:
        twin = case()
        values = torch.cat([view(twin, name).flatten() for name, _ in twin.named_parameters()])
        print(f'"{case.__name__}": """{" ".join(f"{value:.12f}" for value in values)}""",')
