"""Versicolor against virginica, by gradient descent."""

from sklearn.datasets import load_iris

import minilearn as ml

X, species = load_iris(return_X_y=True, as_frame=True)
X, y = X[species > 0], species[species > 0] == 2

model = ml.Sequential(ml.Standardize(X), ml.Linear(4, 1, rng=0), ml.Sigmoid())
trainer = ml.Trainer(model, ml.BCELoss(), ml.SGD(lr=0.5), [ml.Logger(every=100)], ["accuracy"])
history = trainer.fit(X, y, epochs=500)

print("Probability of virginica for every tenth flower:", model(X[::10])[:, 0].round(3))
print(f"Training accuracy {history['accuracy'][-1]:.3f}")
ml.plots.plot_history(history)[0].figure.savefig("iris.png")
