"""An optimizer of your own: RMSprop, as the update rule for one parameter."""

import numpy as np
from sklearn.datasets import load_breast_cancer

import minilearn as ml


class RMSprop(ml.GradientOptimizer):
    def update(self, value, gradient, state, lr):
        square = 0.99 * state.get("square", 0.0) + 0.01 * gradient**2
        return value - lr * gradient / (np.sqrt(square) + 1e-8), {"square": square}


X, y = load_breast_cancer(return_X_y=True)
model = ml.Sequential(ml.Standardize(X), ml.Linear(30, 1, rng=0), ml.Sigmoid())
history = ml.Trainer(model, ml.BCELoss(), RMSprop(lr=0.01), metrics=["accuracy"]).fit(X, y)
print(f"Training accuracy {history['accuracy'][-1]:.3f}")
