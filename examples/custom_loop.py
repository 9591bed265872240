"""A training loop of your own, with no Trainer."""

import numpy as np
from sklearn.datasets import load_wine

import minilearn as ml

X, y = load_wine(return_X_y=True)
model = ml.Sequential(ml.Standardize(X), ml.Linear(13, 3, rng=0), ml.Softmax())
objective = ml.Objective(model, ml.CrossEntropyLoss(), X, y, l2=0.001)
optimizer, rng = ml.Adam(lr=0.05), np.random.default_rng(0)

for epoch in range(1, 11):
    for batch in objective.batches(32, rng):
        optimizer.step(batch)
    print(f"epoch {epoch}: loss {objective.value():.4f}")
print(f"Training accuracy {np.mean(model(X).argmax(axis=1) == y):.3f}")
