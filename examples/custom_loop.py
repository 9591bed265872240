"""A training loop of your own, with no Trainer: your loss, its gradient, clipping and a step."""

import autograd.numpy as anp
import numpy as np
from sklearn.datasets import load_wine

import minilearn as ml

X, y = load_wine(return_X_y=True)
model = ml.Sequential(ml.Standardize(X), ml.Linear(13, 3, rng=0), ml.Softmax())
cross_entropy, optimizer, rng = ml.CrossEntropyLoss(), ml.Adam(lr=0.05), np.random.default_rng(0)


def loss(model, x, y):
    return cross_entropy(model(x), y) + 0.001 * anp.sum(model[1].weight.value ** 2)


@ml.jit
def step(x, y):
    value, gradient = ml.value_and_gradient(lambda m: loss(m, x, y), model)
    optimizer.apply(model, ml.clip_gradient(gradient, max_norm=1.0))
    return value


for epoch in range(1, 11):
    for rows in np.array_split(rng.permutation(len(X)), 6):
        step(X[rows], y[rows])
    print(f"epoch {epoch}: loss {loss(model, X, y):.4f}")
print(f"Training accuracy {np.mean(model(X).argmax(axis=1) == y):.3f}")
