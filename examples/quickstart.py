"""Check a gradient, train with two optimizers, and plot both fits."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import minilearn as ml

X, y = load_breast_cancer(return_X_y=True, as_frame=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)


def new_model():
    return ml.Sequential(ml.Standardize(X_train), ml.Linear(30, 1, rng=0), ml.Sigmoid())


print(ml.check_gradients(ml.Objective(new_model(), ml.BCELoss(), X_train, y_train)), "\n")

figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, optimizer in zip(axes, [ml.SGD(lr=0.1), ml.RandomPerturbation(rng=0)]):
    model, name = new_model(), type(optimizer).__name__
    trainer = ml.Trainer(model, ml.BCELoss(), optimizer, metrics=["accuracy"])
    history = trainer.fit(X_train, y_train, epochs=1000, l2=0.01, validation=(X_test, y_test))
    print(f"{name}: held-out accuracy {history['val_accuracy'][-1]:.3f}")
    ml.plots.plot_history(history, "loss", ax=ax).set_title(name)
figure.savefig("quickstart.png")
print("Saved quickstart.png")
