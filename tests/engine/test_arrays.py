import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import minilearn as ml
from minilearn.engine.matrix import matrix, sparse_grams
from tests.helpers import BASE_X, BASE_Y, flat, logistic, noisy_rows


@pytest.mark.parametrize(
    "X", [BASE_X.tolist(), BASE_X.astype(int), pd.DataFrame(BASE_X), BASE_X[:, 0]]
)
@pytest.mark.parametrize(
    "y",
    [
        BASE_Y[:, None],
        list(BASE_Y),
        BASE_Y == 1,
        pd.Series(BASE_Y),
        pd.Series(BASE_Y, dtype="Int64"),
    ],
)
def test_every_form_of_the_data_gives_one_result(X, y):
    z = 0.5 * BASE_X[:, 0] - 1
    value = ml.Objective(logistic(1, weight=0.5, bias=-1), ml.BCELoss(), X, y).value()
    assert value == pytest.approx(np.mean(np.logaddexp(0, z) - BASE_Y * z), rel=1e-14)


def spoiled(value):
    X = pd.DataFrame(noisy_rows(8, 2)[0], columns=["a", "b"])
    X.loc[5, "b"] = value
    return X


GOOD = spoiled(0.0)


@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    [
        (spoiled(np.nan), BASE_Y, None, "NaN in row 5, column 'b'"),
        (spoiled(-np.inf).to_numpy(), BASE_Y, None, "-inf in row 5, column 1"),
        (scipy.sparse.csc_array(spoiled(np.inf)), BASE_Y, None, "inf in row 5, column 1"),
        (np.ma.masked_equal(GOOD.to_numpy(), 0), BASE_Y, None, "NaN in row 5"),
        (GOOD, np.where(np.arange(8) == 3, np.nan, BASE_Y), None, "y has NaN in row 3"),
        (GOOD[:0], BASE_Y[:0], None, "no rows"),
        (GOOD, BASE_Y[:7], None, r"8 rows, but y has shape \(7,\)"),
        (GOOD.assign(c=1), BASE_Y, None, r"shape \(8, 3\), but the model takes 2"),
        (GOOD, BASE_Y, [1, 1, -1, 1, 1, 1, 1, 1], "negative in row 2"),
        (GOOD, BASE_Y, np.zeros(8), "sample_weight is zero"),
        (GOOD, BASE_Y + 1, None, "y holds 1, 2"),
        (GOOD, pd.Series(BASE_Y)[::-1], None, "index of X in another order"),
        (GOOD, BASE_Y, pd.Series(np.ones(8))[::-1], "index of X in another order"),
        (GOOD.assign(b="x"), BASE_Y, None, "Column 'b'.*TableEncoder"),
        (GOOD.assign(b="x").astype(object), BASE_Y, None, "Column 'b'.*TableEncoder"),
        (GOOD.assign(b=pd.Timestamp(0)), BASE_Y, None, "Column 'b'.*TableEncoder"),
        (GOOD.set_axis(["a", "a"], axis=1), BASE_Y, None, "more than one column named 'a'"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(X, y, weights, message):
    model = logistic(2)
    with pytest.raises(ValueError, match=message):
        ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1)).fit(X, y, sample_weight=weights)
    assert np.array_equal(flat(model), flat(logistic(2)))
    assert model.columns is None


@pytest.mark.parametrize(("optimizer", "batch_size"), [(ml.Newton(), None), (ml.SGD(0.1), 64)])
@pytest.mark.parametrize("row", [10, 99_990])
def test_a_bad_cell_in_large_data_is_found_before_any_step(optimizer, batch_size, row):
    X, y = noisy_rows(100_000, 90)
    X[row, 7] = np.inf
    model = logistic(90)
    with pytest.raises(ValueError, match=f"inf in row {row}, column 7"):
        ml.Trainer(model, ml.BCELoss(), optimizer).fit(X, y, batch_size=batch_size)
    assert np.array_equal(flat(model), flat(logistic(90)))


def test_columns_are_matched_by_name():
    model = logistic(2)
    history = ml.Trainer(model, ml.BCELoss(), ml.SGD(0.1)).fit(
        GOOD, BASE_Y, epochs=3, validation=(GOOD[["b", "a"]], BASE_Y)
    )
    assert np.array_equal(history["loss"], history["val_loss"])
    assert np.array_equal(model(GOOD[["b", "a"]].assign(note="x")), model(GOOD))
    assert model(GOOD.iloc[2][["b", "a"]]) == pytest.approx(model(GOOD)[2:3])
    with pytest.raises(ValueError, match="missing the column 'b'"):
        model(GOOD[["a"]])


@pytest.mark.parametrize(
    ("rows", "width", "count"), [(700, 9, 1), (700, 9, 6), (30, 40, 2), (30, 40, 21)]
)
def test_grams_follow_their_definition(rows, width, count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, width)) * (rng.random((rows, width)) < 0.3)
    h = rng.normal(size=(rows, count))
    expected = np.einsum("ni,nk,nj->kij", x, h, x)
    assert matrix(x).gram(h) == pytest.approx(expected)
    assert sparse_grams(scipy.sparse.csr_array(x), h) == pytest.approx(expected)
