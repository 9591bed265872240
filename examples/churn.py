"""From IBM's telco churn table to a threshold, reasons, plots, a saved model and SQL.

python examples/churn.py telco_churn.csv
"""

import sqlite3
import sys

import pandas as pd
from sklearn.model_selection import train_test_split

import minilearn as ml

if len(sys.argv) != 2:
    sys.exit(__doc__)
X = pd.read_csv(sys.argv[1])
y = X.pop("Churn")
X, X_rest, y, y_rest = train_test_split(X, y, test_size=0.4, random_state=0)
X_tune, X_test, y_tune, y_test = train_test_split(X_rest, y_rest, test_size=0.5, random_state=0)

classifier = ml.LogisticClassifier(curves=True, positive="Yes").fit(X, y)
# Losing a customer costs five times as much as an offer to one who would have stayed.
classifier.choose_threshold(X_tune, y_tune, false_positive=1, false_negative=5)
print(classifier.evaluate(X_test, y_test), end="\n\n")
flagged = X_test[classifier.predict(X_test) == "Yes"]
print(classifier.reasons(flagged.head(), top=2).to_string(), end="\n\n")

ml.plots.plot_effects(classifier)[0].figure.savefig("churn_effects.png")
ml.plots.plot_precision_recall(classifier, X_test, y_test).figure.savefig("churn_precision.png")
ml.plots.plot_explanation(classifier, flagged.iloc[0]).figure.savefig("churn_customer.png")
ml.save(classifier, "churn.safetensors")

database = sqlite3.connect(":memory:")
X_test.to_sql("customers", database)
query = ml.load("churn.safetensors").to_sql("customers", keep=["customerID"])
print(pd.read_sql(query + " ORDER BY probability DESC LIMIT 3", database))
database.close()
