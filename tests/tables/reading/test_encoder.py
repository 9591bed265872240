import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import RFE
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import minilearn as ml
from tests.helpers import network
from tests.tables.frames import mixed


def encode(values, **options):
    X = pd.DataFrame({"x": values})
    encoder = ml.TableEncoder(standardize=False, **options).fit(X)
    return encoder, pd.DataFrame(encoder.transform(X), columns=encoder.get_feature_names_out())


@parametrize_with_checks([ml.TableEncoder()])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_a_mixed_table_feeds_any_module():
    X, y = mixed()
    encoder = ml.TableEncoder().set_output(transform="pandas")
    encoded = encoder.fit_transform(X)
    assert list(encoded) == [
        *("age", "income", "income=(missing)", "job=nurse", "job=pilot", "job=(missing)"),
        *("member", "joined"),
    ]
    assert list(encoder.columns_["treatment"]) == ["number", "number", "category", "number", "date"]
    assert encoded["age"].to_numpy() == pytest.approx((X.age - X.age.mean()) / X.age.std(ddof=0))
    assert not encoded["income"][X["income"].isna()].any()
    assert encoded["job=nurse"].equals((X["job"] == "nurse").astype(float))
    assert encoder.transform(X[X.columns[::-1]].assign(more=1)).equals(encoded)
    assert encoder.transform(X[5:6]).to_numpy() == pytest.approx(encoded[5:6].to_numpy())
    history = ml.Trainer(network(8), ml.BCELoss(), ml.SGD(0.5)).fit(encoded, y == "b")
    assert history["loss"][-1] < 0.95 * np.log(2)
    with pytest.raises(ValueError, match="missing the column 'job'"):
        encoder.transform(X.drop(columns="job"))


def test_weights_count_as_rows():
    X, _ = mixed(60)
    weights = np.where(X["job"] == "pilot", 9, np.arange(60) % 3)
    weighted = ml.TableEncoder(curves=True).fit(X, sample_weight=weights)
    repeated = ml.TableEncoder(curves=True).fit(X.loc[X.index.repeat(weights)])
    assert "job=pilot" not in weighted.get_feature_names_out()
    assert weighted.transform(X) == pytest.approx(repeated.transform(X))


@pytest.mark.parametrize("repeats", [1, 10])
@pytest.mark.parametrize(
    "values",
    [
        ["1.5", " ", "?", "3", "\t4 "],
        ["1.5", "N/A", "-", "3", "4e0"],
        [1.5, None, pd.NA, 3, "4"],
        pd.array([1.5, None, None, 3, 4], "Float64"),
    ],
)
def test_numbers_as_text_with_missing_values(values, repeats):
    _, encoded = encode(pd.Series(values).repeat(repeats).to_numpy())
    assert encoded["x"][::repeats].tolist() == pytest.approx([1.5, 8.5 / 3, 8.5 / 3, 3, 4])
    assert encoded["x=(missing)"][::repeats].tolist() == [0, 1, 1, 0, 0]


def test_booleans_with_a_blank():
    for values in ([True, None, False], ["TRUE", "", "false"], pd.array([True, None, False])):
        assert encode(values)[1]["x"].tolist() == [1, 0.5, 0]


@pytest.mark.parametrize("rows", [3, 40])
def test_dates_in_any_resolution_zone_or_iso_text(rows):
    times = pd.Series(pd.date_range("2024-03-30", periods=rows, freq="36h")).mask(
        lambda t: t.index == 1
    )
    encoder, expected = encode(times)
    assert expected["x"][2] - expected["x"][0] == pytest.approx(3)
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for form in (
        times.dt.as_unit("s"),
        times.dt.as_unit("ns"),
        zoned,
        zoned.astype(str),
        times.astype(object),
    ):
        assert encode(form)[1].to_numpy() == pytest.approx(expected.to_numpy())
        assert encoder.transform(form.to_frame("x")) == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize(
    ("values", "option"),
    [
        (["1,200", "950"], "thousands="),
        ([f"{i} {unit}" for i in range(20) for unit in ("kg", "lb")], "converters="),
        (["0.5", "1.25", "<0.01"], "converters="),
        (["01/02/2024", "03/04/2024"], "parse_dates="),
        (["1 Feb 2024", "Mar 3, 2024"], "parse_dates="),
        (["2024-01-02", "2024-01-03", "soon"], "parse_dates="),
        (["1.5", "2.5", "oops"], "na_values="),
        (["1", "0", "x", "1"], "header="),
    ],
)
def test_doubtful_text_is_never_silently_categories(values, option):
    with pytest.raises(ValueError, match=f"Column 'x'.*{option}.*categorical="):
        encode(values * 3)
    assert encode(values * 9, categorical=["x"])[0].columns_["treatment"]["x"] == "category"


@pytest.mark.parametrize(
    "values", [["0", "1", "2", "3+"], ["02134", "10001"], ["1 year", "2 years", "10+ years"]]
)
def test_codes_that_look_like_numbers_are_categories(values):
    assert encode(values * 5)[1].shape[1] == len(values) - 1


def test_text_that_is_no_number_at_prediction():
    encoder, _ = encode([1.0, 2.0] * 10)
    with pytest.raises(ValueError, match="'x' holds numbers, but row 1 has '1,5'"):
        encoder.transform(pd.DataFrame({"x": ["1", "1,5"]}))
    with pytest.raises(ValueError, match="inf in row 0, column 'x'"):
        encoder.transform(pd.DataFrame({"x": [np.inf]}))
    with pytest.warns(UserWarning, match="1 of 1 rows in 'x'"):
        assert encoder.transform(pd.DataFrame({"x": [np.nan]})).item() == 1.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1;2\n3;4\n", "sep=';'"),
        ("sep=,\na,b,c\n1,2,3\n", "skiprows="),
        ("Report,,\na,b,c\n1,2,3\n4,5,6\n", "skiprows="),
    ],
)
def test_a_file_read_with_the_wrong_options(text, message):
    with pytest.raises(ValueError, match=message):
        ml.TableEncoder().fit(pd.read_csv(io.StringIO(text)))


def test_spellings_of_one_word_are_one_level():
    encoder, encoded = encode([" yes", "Yes", "yes\t", "no", "No", "NO", "no"] * 3)
    assert encoded.to_dict("list") == {"x=yes": [1, 1, 1, 0, 0, 0, 0] * 3}
    assert "merged" in encoder.columns_["reason"]["x"]
    assert encoder.transform(pd.DataFrame({"x": ["YES "]})).item() == 1


@pytest.mark.parametrize(
    "values",
    [["AA", "Aa", "aa"], ["AABB", "AaBb", "aabb"], ["AAA", "Aaa", "aaa"], ["rYb", "RYB", "ryb"]],
)
def test_case_that_carries_meaning_is_kept(values):
    with pytest.warns(UserWarning, match="differ only in case"):
        assert encode(values * 5)[1].shape[1] == 2


def test_a_pandas_categorical_is_taken_as_it_is():
    assert encode(pd.Categorical(["yes", "Yes", " yes", "?", "1.5"] * 5))[1].shape[1] == 4


def test_codes_survive_a_change_of_dtype():
    encoder, _ = encode([1, 1, 2, 2, None, None], categorical=["x"])
    for values in ([2, None], ["2", " "], ["2.0", np.nan], pd.array([2, None], "Int64")):
        assert encoder.transform(pd.DataFrame({"x": values})).tolist() == [[0, 1], [0, 0]]
    assert not encoder.transform(pd.DataFrame({"x": [np.nan] * 20})).any()


def test_values_that_occur_once_are_pooled_and_unseen_ones_join_them():
    encoder, encoded = encode(["a"] * 50 + ["b"] * 30 + list("cdefg"))
    assert encoded.sum().to_dict() == {"x=b": 30, "x=(other)": 5}
    assert encoder.transform(pd.DataFrame({"x": ["c", "z"]})).tolist() == [[0, 1], [0, 1]]


def test_what_another_csv_reader_makes_of_a_level_is_that_level():
    encoder, _ = encode(["Yes", "No", None, "None"] * 5)
    known = encoder.transform(pd.DataFrame({"x": ["Yes", "No", None, None, "None"]}))
    others = pd.DataFrame({"x": [True, "false", "n/a", "NULL", "None"]})
    assert np.array_equal(encoder.transform(others), known)


def test_useless_columns_are_reported_and_cost_little():
    n, rng = 200_000, np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "key": np.char.add("k", (np.arange(n) % 100_000).astype(str)),
            "rare": np.char.add(
                "r", np.where(rng.random(n) < 0.9, rng.integers(1, 5000, size=n), 0).astype(str)
            ),
            "same": 7.0,
            "blank": np.nan,
            "Unnamed: 0": np.arange(n),
            "step": np.arange(n),
        }
    )
    tracemalloc.start()
    encoder = ml.TableEncoder(min_count=100).fit(X)
    encoded = encoder.transform(X.drop(columns=["key", "same"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    table = encoder.columns_
    assert list(table["treatment"]) == [
        "ignored",
        "category",
        "ignored",
        "ignored",
        "ignored",
        "number",
    ]
    assert table["flag"]["step"] == "likely row numbers" and "identifier" in table["reason"].iloc[4]
    assert "4,999 rare ones pooled" in table["reason"]["rare"]
    assert (encoded.shape[1], peak < 60e6) == (2, True)


def test_shuffled_row_numbers_are_flagged_in_a_long_table():
    X = pd.DataFrame({"step": np.random.default_rng(0).permutation(50_000)})
    assert ml.TableEncoder().fit(X).columns_["flag"]["step"] == "likely row numbers"


def test_columns_that_give_the_label_away_are_flagged():
    X, y = mixed()
    X = X.assign(copy=y, refund=(y == "b") * 100 + X["age"], code=(y == "b") * 1)
    with pytest.warns(UserWarning, match="'copy', 'refund', 'code' alone gives the label away"):
        flags = ml.TableEncoder().fit(X, y).columns_["flag"]
    assert list(flags.index[flags != ""]) == ["copy", "refund", "code"]


def test_durations_as_text_and_a_stray_zero():
    assert encode(["1 days 12:00:00", "3 days 00:00:00"])[1]["x"].tolist() == [1.5, 3]
    assert encode(["00", "7", "120"])[1]["x"].tolist() == [0, 7, 120]


def test_other_forms_of_a_known_level():
    encoder, _ = encode(["10001", "02134", "caf\u00e9", "nurse"] * 5 + ["10001"])
    known = encoder.transform(pd.DataFrame({"x": ["02134", "caf\u00e9", "nurse", "nurse"]}))
    others = pd.DataFrame({"x": [2134, "cafe\u0301", "nurse.", "\uff4eurse"]})
    assert np.array_equal(encoder.transform(others), known)


@pytest.mark.parametrize("model", [RandomForestClassifier(3, random_state=0), LinearSVC()])
def test_the_sparse_result_of_many_levels_suits_other_estimators(model):
    x = np.random.default_rng(0).normal(size=5500)
    X = pd.DataFrame({"x": x, "store": [f"s{k % 1100}" for k in range(5500)]})
    y = (x > 0) ^ (X.index % 29 == 0)
    assert make_pipeline(ml.TableEncoder(), model).fit(X, y).score(X, y) > 0.85


def test_recursive_elimination_by_importance_takes_missing_values():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 4)))
    y = 2 * X[1] - 2 * X[3] + rng.logistic(size=300) > 0
    X.iloc[::7, :2] = np.nan
    select = RFE(ml.LogisticClassifier(), n_features_to_select=2, importance_getter="importances_")
    assert select.fit(X, y).get_support(indices=True).tolist() == [1, 3]


@pytest.mark.parametrize("curves", [["age"], "age", pd.Index([" age"]), ("age", "member")])
def test_only_the_named_columns_get_curves(curves):
    X, y = mixed()
    encoder = ml.TableEncoder(curves=curves).fit(X, y)
    curved = {name.split(":")[0] for name in encoder.get_feature_names_out() if ":ramp" in name}
    assert curved == {"age"}
    assert list(encoder.columns_["treatment"][:2]) == ["number curve", "number"]


def test_curves_name_the_columns_of_an_array_by_position():
    X = np.random.default_rng(0).normal(size=(50, 2))
    for curves, expected in ((0, "number curve"), ([0], "number curve"), ([], "number")):
        treatment = ml.TableEncoder(curves=curves).fit(X).columns_["treatment"]
        assert list(treatment) == [expected, "number"]


@pytest.mark.parametrize(("name", "message"), [("job", "read as levels"), ("agee", "but X has")])
def test_a_curve_needs_a_number_column(name, message):
    with pytest.raises(ValueError, match=f"curves names '{name}'.*{message}"):
        ml.TableEncoder(curves=[name]).fit(mixed()[0])


def test_a_curve_for_one_column_is_saved_and_leaves_the_others_their_odds_ratios(tmp_path):
    X, y = mixed()
    ml.save(ml.LogisticClassifier(curves=["age"]).fit(X, y), tmp_path / "model")
    loaded = ml.load(tmp_path / "model")
    assert loaded.curves == ["age"]
    assert loaded.summary()["odds_ratio"][["age", "member"]].isna().tolist() == [True, False]


@pytest.mark.parametrize("copies", [1, 3])
def test_sorted_or_copied_rows_give_nothing_away(copies):
    X, y = mixed()
    order = np.argsort(y, kind="stable").repeat(copies)
    encoder = ml.TableEncoder().fit(X.iloc[order], np.asarray(y)[order])
    assert not encoder.columns_["flag"].any()


def test_many_common_levels_may_give_the_label_away():
    reason = np.random.default_rng(0).integers(40, size=1000)
    with pytest.warns(UserWarning, match="'reason' alone gives the label away"):
        ml.TableEncoder().fit(pd.DataFrame({"reason": reason}).map("r{}".format), reason % 2)


def test_a_column_named_index_is_ignored_only_if_it_numbers_the_rows():
    numbering = np.random.default_rng(0).permutation(5000)[:200]
    assert list(encode(numbering)[0].columns_["treatment"]) == ["number"]
    duplicated = np.append(numbering, numbering[:4])
    for values, expected in (
        (numbering, "ignored"),
        (duplicated, "ignored"),
        (numbering % 50, "number"),
    ):
        columns = ml.TableEncoder().fit(pd.DataFrame({"index": values})).columns_
        assert columns["treatment"]["index"] == expected


@pytest.mark.parametrize(("min_count", "terms"), [(None, 2), (4, 1)])
def test_far_values_get_an_indicator_as_a_value_gets_a_level(min_count, terms):
    ages = np.append(np.arange(20.0, 80), [-9999] * 3)
    assert encode(ages, min_count=min_count)[1].shape[1] == terms
