"""An optimizer of your own: step against the sign of the gradient."""

import numpy as np
from sklearn.datasets import load_breast_cancer

import minilearn as ml


class SignDescent(ml.Optimizer):
    def __init__(self, lr):
        self.lr = lr

    def step(self, objective):
        vector = objective.vector()
        loss, gradient = objective.slope_at(vector)
        objective.move_to(vector - self.lr * np.sign(gradient))
        return loss


X, y = load_breast_cancer(return_X_y=True)
model = ml.Sequential(ml.Standardize(X), ml.Linear(30, 1, rng=0), ml.Sigmoid())
history = ml.Trainer(model, ml.BCELoss(), SignDescent(lr=0.01), metrics=["accuracy"]).fit(X, y)
print(f"Training accuracy {history['accuracy'][-1]:.3f}")
