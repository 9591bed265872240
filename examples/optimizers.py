"""Four optimizers train the same logistic regression, and one plot compares their losses."""

from sklearn.datasets import load_breast_cancer

import minilearn as ml

X, y = load_breast_cancer(return_X_y=True)
optimizers = {
    "RandomPerturbation": ml.RandomPerturbation(rng=0),
    "SGD": ml.SGD(lr=0.1),
    "Adam": ml.Adam(lr=0.05),
    "Newton": ml.Newton(),
}

histories = {}
for name, optimizer in optimizers.items():
    model = ml.Sequential(ml.Standardize(X), ml.Linear(30, 1, rng=0), ml.Sigmoid())
    history = ml.Trainer(model, ml.BCELoss(), optimizer).fit(X, y, epochs=100, l2=0.001)
    histories[name] = history
    print(f"{name:>18}: loss {history[-1]['loss']:.4f} after {len(history)} epochs")

ax = ml.plots.plot_history(histories, "loss")
ax.set_title("Logistic regression on the breast cancer data")
ax.figure.savefig("optimizers.png")
