"""From a raw table to predictions, a coefficient table and plots.

    python examples/table.py [CSV LABEL_COLUMN]

Without arguments it uses scikit-learn's copy of the Wisconsin breast-cancer table.
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import minilearn as ml

if len(sys.argv) == 3:
    X = pd.read_csv(sys.argv[1])
    y = X.pop(sys.argv[2])
elif len(sys.argv) == 1:
    X, y = load_breast_cancer(return_X_y=True, as_frame=True)
    y = y.map({0: "malignant", 1: "benign"})
else:
    sys.exit(__doc__)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

classifier = ml.LogisticClassifier().fit(X_train, y_train)
print(classifier.columns_.to_string(), end="\n\n")
print(classifier.summary(), end="\n\n")
print(classifier.evaluate(X_test, y_test))

figure, axes = plt.subplots(1, 3, figsize=(16, 5), layout="constrained")
ml.plots.plot_roc(classifier, X_test, y_test, ax=axes[0])
ml.plots.plot_calibration(classifier, X_test, y_test, ax=axes[1])
ml.plots.plot_coefficients(classifier, top=15, ax=axes[2])
figure.savefig("table.png")
print("Saved table.png")
