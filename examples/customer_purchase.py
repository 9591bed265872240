"""Who buys? Climb accuracy with a straight line, then give each column a curve.

    python examples/customer_purchase.py [CSV]

The table is Rabie El Kharoua's "Predict Customer Purchase Behavior Dataset" on Kaggle.
"""

import sys

import numpy as np
import pandas as pd

import minilearn as ml


def generated_table(n=1500):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "Age": rng.integers(18, 71, n),
            "Gender": rng.integers(0, 2, n),
            "AnnualIncome": rng.uniform(20_000, 150_000, n),
            "NumberOfPurchases": rng.integers(0, 21, n),
            "ProductCategory": rng.integers(0, 5, n),
            "TimeSpentOnWebsite": rng.uniform(1, 60, n),
            "LoyaltyProgram": rng.integers(0, 2, n),
            "DiscountsAvailed": rng.integers(0, 6, n),
        }
    )
    reasons = [table.Age < 40, table.AnnualIncome > 50_000, table.TimeSpentOnWebsite > 30]
    reasons += [table.LoyaltyProgram == 1, table.DiscountsAvailed > 2]
    return table.assign(PurchaseStatus=(sum(reasons) + rng.normal(0, 0.3, n) > 2.5).astype(int))


if len(sys.argv) > 1:
    table = pd.read_csv(sys.argv[1])
else:
    print("No CSV was given, so this runs on a generated table with the same columns.")
    table = generated_table()
X, y, cut = table.drop(columns="PurchaseStatus"), table["PurchaseStatus"], len(table) * 4 // 5
X_train, y_train, X_test, y_test = X[:cut], y[:cut], X[cut:], y[cut:]

model = ml.Sequential(ml.Standardize(X_train), ml.Linear(X.shape[1], 1, rng=0), ml.Sigmoid())
record = ml.ParameterHistory()
trainer = ml.Trainer(model, ml.ZeroOneLoss(), ml.RandomPerturbation(rng=0), callbacks=[record])
trainer.fit(X_train, y_train, epochs=1000)
print(f"Hill climbing: test accuracy {1 - ml.ZeroOneLoss()(model(X_test), y_test):.3f}")
ml.plots.plot_parameters(record)[0].figure.savefig("purchase_weights.png")

classifier = ml.LogisticClassifier(curves=True, categorical=["ProductCategory"])
classifier.fit(X_train, y_train)
print(f"Curves: test accuracy {classifier.score(X_test, y_test):.3f}")
new = ~table.duplicated()[cut:]
print(f"Curves, on the {new.sum()} test rows that repeat no earlier row: ", end="")
print(f"{classifier.score(X_test[new], y_test[new]):.3f}")
ml.plots.plot_effects(classifier)[0].figure.savefig("purchase_effects.png")
print("Saved purchase_weights.png and purchase_effects.png")
