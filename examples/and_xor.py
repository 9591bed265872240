"""A line learns AND and cannot learn XOR. One hidden layer can."""

import matplotlib.pyplot as plt

import minilearn as ml

X = [[0, 0], [0, 1], [1, 0], [1, 1]]
AND, XOR = [0, 0, 0, 1], [0, 1, 1, 0]
cases = {
    "AND, a line": (AND, [ml.Linear(2, 1, rng=0)]),
    "XOR, a line": (XOR, [ml.Linear(2, 1, rng=0)]),
    "XOR, a hidden layer": (XOR, [ml.Linear(2, 8, rng=0), ml.Tanh(), ml.Linear(8, 1, rng=1)]),
}

figure, axes = plt.subplots(1, 3, figsize=(13, 3.5), layout="constrained")
for ax, (name, (y, layers)) in zip(axes, cases.items()):
    model = ml.Sequential(*layers, ml.Sigmoid())
    trainer = ml.Trainer(model, ml.BCELoss(), ml.Adam(lr=0.05), metrics=["accuracy"])
    last = trainer.fit(X, y, epochs=200)[-1]
    print(f"{name}: loss {last['loss']:.3f}, accuracy {last['accuracy']:.3f}")
    ml.plots.plot_decision_boundary(model, X, y, ax=ax).set_title(name)
figure.savefig("and_xor.png")
