"""The query of `to_sql`, run in real databases, gives `predict_proba` or NULL."""

import datetime
import shutil
import sqlite3
import subprocess
import warnings
from contextlib import closing
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import minilearn as ml
from tests.conftest import TABLES
from tests.tables.frames import mixed

HOSTILE = ["it's", 'say "no"', "a; DROP TABLE rows; --", "select", "back\\slash", "50%?", "a\n b"]


def in_sqlite(query, frame, table):
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql(table, database, index=False)
        return pd.read_sql(query, database)


def duckdb():
    return pytest.importorskip("duckdb").connect(config={"threads": 1})


def in_duckdb(query, frame, table):
    with duckdb() as database:
        database.execute("SET TimeZone = 'Asia/Kolkata'")
        database.register(table, frame)
        return database.sql(query).df()


def csv_in_duckdb(query, path, names, has_header, separator):
    """DuckDB's reader chooses each column's type."""
    with duckdb() as database:
        database.read_csv(path, names=names, header=has_header, sep=separator).to_table("rows")
        return database.sql(query).df()


def csv_in_sqlite(query, path, names, has_header, separator):
    """The reader of SQLite's shell makes every cell text."""
    if not shutil.which("sqlite3"):
        pytest.skip("SQLite's shell is not installed")
    columns = ", ".join(f'"{name}" TEXT' for name in names)
    script = f"CREATE TABLE rows ({columns});\n.mode csv\n.separator {separator}\n"
    script += f".import --skip {int(has_header)} '{path}' rows\n.mode list\n{query};\n"
    output = subprocess.run(["sqlite3"], input=script, capture_output=True, text=True, check=True)
    return pd.DataFrame({"probability": [float(p or "nan") for p in output.stdout.splitlines()]})


@pytest.fixture(params=[csv_in_sqlite, csv_in_duckdb])
def run_on_csv(request):
    return request.param


@pytest.fixture(params=[in_sqlite, in_duckdb])
def run(request):
    return request.param


def scored(run, classifier, stored, table="rows"):
    query = classifier.to_sql(table, keep="row number")
    result = run(query, stored.assign(**{"row number": range(len(stored))}), table)
    return result.sort_values("row number").drop(columns="row number").astype(float)


def predicted(classifier, X):
    """What the query should return."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These rows differ")
        expected = classifier.predict_proba(X)
    if expected.shape[1] > 2:
        return expected
    return expected[:, classifier.classes_ == classifier.contrasts_.classes[0]]


def assert_same(run, classifier, X, stored=None, table="rows"):
    """`stored` is X as the database has it."""
    found = scored(run, classifier, X if stored is None else stored, table)
    np.testing.assert_allclose(found, predicted(classifier, X), rtol=0, atol=1e-9)


def assert_same_or_null(run, classifier, cells):
    """For a model of one column, x. A cell that Python refuses must get NULL."""
    X = pd.DataFrame({"x": cells}, dtype=object)
    for cell, found in zip(cells, scored(run, classifier, X)["probability"]):
        try:
            expected = predicted(classifier, {"x": cell}).item()
        except ValueError:
            expected = np.nan
        assert np.isnan(found) or found == pytest.approx(expected, abs=1e-9), cell


def fit_on(cells, **settings):
    """A model of one column, x, in which the cells recur and have different effects."""
    X = pd.DataFrame({"x": pd.Series(cells).repeat(30).reset_index(drop=True)})
    y = np.arange(len(X)) % 30 < 4 + 22 * (np.arange(len(X)) // 30) / len(cells)
    return ml.LogisticClassifier(l2=1e-3, **settings).fit(X, y), X[::30]


def labels_for(*columns, seed=0):
    """Labels that depend on each column's distinct values."""
    rng = np.random.default_rng(seed)
    codes = [pd.factorize(pd.Series(column), sort=True)[0] for column in columns]
    signal = sum(2 * own / own.max() - 1 for own in codes)
    return signal + rng.logistic(size=len(signal)) > 0


CSV_FILES = TABLES | {"admissions": ("admit", {}), "lending_club_sample": ("Loan.Length", {})}


@pytest.fixture(scope="module", params=CSV_FILES)
def public(request, data_folder, tmp_path_factory):
    """A model of some rows of a public table, all its rows, and how to read its file."""
    path, (target, options) = data_folder / f"{request.param}.csv", CSV_FILES[request.param]
    text, path = path.read_text(), tmp_path_factory.mktemp("csv") / path.name
    path.write_text(text.strip() + "\n")  # not every reader takes a bare CR or a blank last line
    frame = pd.read_csv(path, **options).rename(columns=str)
    X, y = frame.drop(columns=str(target)), frame[str(target)]
    rows = X.sample(min(len(X) // 2, 1000), random_state=0).index
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # ckd's id gives its label away
        classifier = ml.LogisticClassifier(curves=True, interactions="auto")
        classifier.fit(X.loc[rows], y[rows])
    return classifier, X, (str(path), list(frame), "header" not in options, options.get("sep", ","))


def test_public_tables_loaded_by_pandas(run, public):
    assert_same(run, *public[:2])


def test_public_tables_loaded_by_the_database(run_on_csv, public):
    classifier, X, file = public
    found = run_on_csv(classifier.to_sql(), *file)
    np.testing.assert_allclose(found, predicted(classifier, X), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        (["Yes", "No"], {}),
        (["t", "f", "n/a"], {}),
        (["red", "n/a", "green", "NULL", "None"], {}),
        (["007", "12", "3"], {"categorical": "x"}),
        (["0.10", "2.50", "3"], {"categorical": "x"}),
        (["08:00", "13:30", "23:05"], {"categorical": "x"}),
        (["2021-01-05T08:00:00", "2021-01-05T09:00:00"], {"categorical": "x"}),
    ],
    ids=str,
)
def test_a_file_that_the_database_reads_differently(run_on_csv, cells, settings, tmp_path):
    (path := tmp_path / "rows.csv").write_text("\n".join(["x", *cells, ""]))
    classifier, X = fit_on(pd.read_csv(path)["x"], **settings)
    found = run_on_csv(classifier.to_sql(), str(path), ["x"], True, ",")
    np.testing.assert_allclose(found, predicted(classifier, X), rtol=0, atol=1e-9)


def test_a_decimal_comma_does_not_apply_to_a_typed_number(run):
    classifier, _ = fit_on(["1234,56", "2.500,5", "17,25", "3100"])
    assert_same(run, classifier, pd.DataFrame({"x": [1234.56, 1.234, -2.5, 2500, 0.125]}))
    assert_same(run, classifier, pd.DataFrame({"x": [1234, -17]}))
    assert_same(run, classifier, pd.DataFrame({"x": ["1234,56", "1.234", "-2.500"]}))


@pytest.mark.parametrize(
    ("levels", "column_type"),
    [
        (np.float32([0.1, 0.25, 1.7]), "FLOAT"),
        (np.float32([0.1, 0.25, 1.7]), "DOUBLE"),
        ([0.1, 1 / 3, 2], "FLOAT"),
        ([0.5, 1.25, 3], "NUMERIC(6,2)"),
        ([1, 2, 3], "NUMERIC(6,2)"),
        ([Decimal("0.50"), Decimal("1.25"), Decimal("3.00")], "DOUBLE"),
        (pd.to_datetime(["2021-01-05", "2021-02-05"]), "DATE"),
        (pd.to_datetime(["2021-01-05 08:00", "2021-02-05 09:30"], utc=True), "TIMESTAMPTZ"),
        ([datetime.date(2021, 1, 5), datetime.date(2021, 2, 5)], "TIMESTAMP"),
        ([datetime.time(8), datetime.time(13, 30)], "TIME"),
    ],
    ids=str,
)
def test_typed_levels_are_matched_by_value(levels, column_type):
    classifier, X = fit_on(levels, categorical="x")
    with duckdb() as database:
        database.execute(f"SET TimeZone = 'Asia/Kolkata'; CREATE TABLE rows (x {column_type})")
        database.executemany("INSERT INTO rows VALUES (?)", [[str(x)] for x in X["x"].to_numpy()])
        found = database.sql(classifier.to_sql()).df()
    np.testing.assert_allclose(found, predicted(classifier, X), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "levels",
    [
        np.float32([0.1, 0.25, 1.7]),
        [0.1 + 0.2, 0.3, 1 / 3],
        [datetime.time(8), datetime.time(13, 30)],
        pd.to_datetime(["2021-01-05", "2021-02-05"]),
    ],
    ids=str,
)
def test_typed_levels_as_pandas_stores_them(run, levels):
    assert_same(run, *fit_on(levels, categorical="x"))


@pytest.mark.parametrize(
    "cells",
    [
        ["50 m\u00b2", "2 m\u00b2", "120 m\u00b2"],
        ["5 \u00b5g", "7.5 \u00b5g", "20 \u00b5g"],
        ["1\u2009200", "3\u202f400", "80"],
        ["\u22125", "3", "\u22120.5"],
        ["\u2212$5", "$3,000", "$12,34,567.50"],
    ],
    ids=ascii,
)
def test_typographic_numbers(run, cells):
    classifier, X = fit_on(cells)
    assert classifier.columns_["treatment"]["x"] == "number"
    assert_same(run, classifier, X)


@pytest.mark.parametrize(
    ("cells", "pieces"),
    [
        (["1.5", "-2", "30"], ["1", "0", ".", "-", "+", "e", "\u2212", "true", "|", "n/a"]),
        (["$1,200.5", "$3", "$40"], ["$", "1", "0", "200", ",", ",300", ".", "-", "(", ")", "'"]),
        (["1.200,5 m2", "3 m2", "40 m2"], ["m2", "2", "0", ".300", ",", ".", "-", "m\u00b2"]),
        (["1%", "3%", "40%"], ["%", "1", "0", "200", ",", ".", "-"]),
        (
            ["new york", "\u00c9ire", "AA", "aa"],
            ["NEW", " ", "york", "\u00e9", "ire", ".", "a", "\uff41"],
        ),
        (
            ["7", "-1", "1.5", "none at all", "few", "many", "lots"],
            ["7", "0", ".", "-", "1", "5", "e", "True"],
        ),
    ],
    ids=ascii,
)
@pytest.mark.filterwarnings("ignore:.*differ only in case")
def test_no_text_gets_another_number(run, cells, pieces):
    classifier, rng = fit_on(cells)[0], np.random.default_rng(0)
    texts = {"".join(rng.choice(pieces, rng.integers(1, 5))) for _ in range(400)}
    assert_same_or_null(run, classifier, sorted(texts))


def test_dates_that_do_not_exist_get_null(run):
    classifier, _ = fit_on(pd.to_datetime(["2020-01-01", "2021-06-01", "2023-01-01"]))
    days = ["2021-02-30", "0000-00-00", "2021-02-29", "1900-02-29", "2021-13-01", "2021-04-31"]
    times = [
        f"2021-01-05 {time}" for time in ("25:00", "10:61", "10:00:75", "10:00:1.2.3", "10:00+")
    ]
    assert scored(run, classifier, pd.DataFrame({"x": days + times}))["probability"].isna().all()
    assert_same(run, classifier, pd.DataFrame({"x": ["2020-02-29", "2021-12-31 23:59:59.5"]}))


@pytest.mark.parametrize(
    ("levels", "typed"),
    [(["Y", "N"], ["true", "false"]), (["Jan 5, 2021", "Feb 5, 2021"], ["2021-01-05"])],
)
def test_a_typed_cell_that_may_stand_for_a_level_gets_null(run, levels, typed):
    classifier, _ = fit_on(levels, categorical="x")
    assert scored(run, classifier, pd.DataFrame({"x": typed}))["probability"].isna().all()


def test_an_older_file_gives_null_for_words_that_it_has_no_code_for(run):
    classifier, X = fit_on(["Yes", "No", None])
    saved = classifier.to_saved()
    saved["encoding"]["terms"][0]["codes"] = {"Yes": 2, "No": 1, "": 0}
    older = ml.LogisticClassifier.from_saved(saved)
    assert_same(run, older, X)
    found = scored(run, older, pd.DataFrame({"x": ["true", "false", "n/a"]}))
    assert found["probability"].isna().all()


@pytest.mark.parametrize(
    ("columns", "classes", "keep", "message"),
    [
        (["t", "T"], "ab", [], "'t' and 'T'"),
        (["t", "u"], "ab", ["Probability"], "'Probability' and 'probability'"),
        (["t", "u"], "ab", ["probability"], "'probability' and 'probability'"),
        (["t", "u"], "ab", ["T"], "'t' and 'T'"),
        (["x" * 63 + "a", "x" * 63 + "b"], "ab", [], "cannot tell"),
        (["t", "u"], ["a", "b", "\u00e9" * 26], [], "63 bytes"),
        (["t", "u"], ["AA", "Aa", "b"], [], "'probability_AA' and 'probability_Aa'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*differ only in case")
def test_names_that_a_database_would_confuse_are_refused(columns, classes, keep, message):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=columns)
    classifier = ml.LogisticClassifier().fit(X, pd.Categorical(np.resize(list(classes), 60)))
    with pytest.raises(ValueError, match=message):
        classifier.to_sql(keep=keep)


@pytest.mark.parametrize(
    ("classes", "settings"),
    [
        (2, {"positive": "a"}),
        (2, {"optimizer": ml.LBFGS()}),
        (2, {"interactions": [("age", "job"), ("age", "income"), ("job", "member")]}),
        (3, {"curves": True, "interactions": [("income", "job"), ("age", "joined")]}),
    ],
)
def test_every_kind_of_term(run, classes, settings, tmp_path):
    X, y = mixed(600, classes=classes)
    X.loc[:29, "age"] = -999
    X.loc[30:32, "job"] = ["poet", "spy", "judge"]
    ml.save(ml.LogisticClassifier(**settings).fit(X, y), tmp_path / "model")
    new, _ = mixed(100, seed=1)
    new.loc[:3, "age"] = [-999, np.nan, 500, -5000]
    new.loc[4:9, "job"] = ["poet", "astronaut", " Nurse\t", "?", "", "PILOT"]
    new.loc[10, "joined"] = pd.NaT
    classifier = ml.load(tmp_path / "model")
    assert "age=(far below)" in classifier.encoder_.get_feature_names_out()
    assert_same(run, classifier, new)


def test_names_and_levels_stay_text(run):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice(HOSTILE, 400) for name in [*HOSTILE[:4], " text0 "]})
    X["logit0"], X["source"] = rng.normal(size=(2, 400))
    X["spelled"] = rng.choice(["New  York", "10 m²", "Österreich", "x\u00a0y"], 400)
    X.loc[:1, "spelled"] = ["rare  one", "Rare Straße"]
    y = np.where(labels_for(X["it's"], X["spelled"]), rng.choice(HOSTILE[:2], 400), HOSTILE[2])
    classifier, table = ml.LogisticClassifier().fit(X, y), "from; it's"
    assert_same(run, classifier, X, table=table)
    result = run(classifier.to_sql(table, keep=["logit0", "select"]), X, table)
    assert list(result) == ["logit0", "select", *(f"probability_{c}" for c in sorted(HOSTILE[:3]))]
    assert sorted(result["logit0"]) == sorted(X["logit0"])


def test_codes_match_whatever_type_the_database_gives_them(run):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"code": rng.integers(-1, 4, 300), "flag": rng.random(300) < 0.5})
    X["exact"], X["zip"] = (
        X["code"][::-1].astype("category").array,
        rng.choice(["02134", "10001"], 300),
    )
    X.loc[:1, "code"] = [77, 8]
    y = labels_for(*X.T.to_numpy())
    classifier = ml.LogisticClassifier(categorical=["code", "flag"]).fit(X, y)
    for dtype in (int, float):
        assert_same(run, classifier, X, X.astype(dtype))
    assert_same(run, classifier, X, X.astype({"exact": int}))


@pytest.mark.parametrize(
    "spell",
    [
        " {:.2f} ".format,
        "{:.3e}".format,
        "{:.2f}%".format,
        lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})",
        lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,")),
        "{:.0f} m2".format,
    ],
)
def test_numbers_that_arrive_as_text(run, spell):
    x = np.random.default_rng(0).normal(500, 2000, 200)
    X = pd.DataFrame({"amount": [*map(spell, x[:-4]), " ", "N/A", "#DIV/0!", None]})
    assert_same(run, ml.LogisticClassifier().fit(X, labels_for(x)), X)


def test_a_cell_that_python_refuses_gets_no_probability(run):
    X, y = mixed()
    classifier = ml.LogisticClassifier().fit(X, y)
    stored = X[:5].astype({"age": str, "joined": str})
    stored.loc[:2, "age"], stored.loc[3, "joined"] = ["forty", "inf", "NaN"], "24/05/2009"
    assert scored(run, classifier, stored)["probability"].isna().tolist() == [1, 1, 0, 1, 0]


def test_dates_and_times_of_any_century_and_zone(run):
    rng = np.random.default_rng(0)
    microseconds = rng.integers(-(10**16), 8 * 10**15, 300)
    times = pd.Series(microseconds.astype("M8[us]"))
    times[:4] = pd.to_datetime(["1900-02-28", "1900-03-01", "2000-02-29", "2100-03-01"])
    zones = rng.choice(["", "Z", "+02:00", "-0330", "+05"], 300)
    X = pd.DataFrame({"time": times, "day": times.dt.strftime("%Y-%m-%d")[::-1].array})
    X["zoned"] = times.dt.strftime("%Y-%m-%dT%H:%M").sample(frac=1, random_state=0).array + zones
    X["aware"] = pd.Timestamp("2024-03-31", tz="Europe/Paris") + pd.to_timedelta(
        rng.integers(10**6, size=300), "s"
    )
    classifier = ml.LogisticClassifier().fit(X, labels_for(X["time"], X["aware"]))
    assert_same(run, classifier, X)


@pytest.mark.parametrize("classes", [2, 3])
def test_extreme_logits_do_not_overflow(run, classes):
    X, y = mixed(classes=classes)
    assert_same(run, ml.LogisticClassifier().fit(X, y), X[:4].assign(age=[-1e9, -3e4, 3e4, 1e9]))


@pytest.mark.parametrize("classes", [2, 3])
def test_thousands_of_levels_are_joined_and_the_rows_keep_their_order(run, classes):
    stores = np.random.default_rng(0).permutation(np.arange(9000) % 1500)
    X = pd.DataFrame({"store": [f"store {k}" for k in stores], "zip": stores // 10})
    y = labels_for(stores) + (classes > 2) * labels_for(stores, seed=1).astype(int)
    classifier = ml.LogisticClassifier().fit(X, y)
    assert classifier.columns_["terms"].tolist() == [1499, 149]
    new = X[:200].assign(store=["STORE 7", "unseen", *X["store"][2:200]])
    query = classifier.to_sql()
    assert query.count("WHEN") < 100  # PostgreSQL takes minutes to compile thousands
    np.testing.assert_allclose(run(query, new, "rows"), predicted(classifier, new), 0, 1e-9)
    top = run(query + " ORDER BY 1 DESC LIMIT 1", new, "rows")
    assert top.iloc[0, 0] == pytest.approx(predicted(classifier, new)[:, 0].max())


def test_an_array_of_many_of_whole_numbers(run):
    X = np.random.default_rng(0).integers(5, size=(50, 150))
    classifier = ml.LogisticClassifier(l2=0.1).fit(X, X[:, 0] > 2)
    assert_same(run, classifier, X, pd.DataFrame(X).add_prefix("x"))


def test_an_absent_column_is_an_error_and_not_a_string():
    X, y = mixed()
    query = ml.LogisticClassifier().fit(X, y).to_sql(("main", "rows"))
    assert list(in_sqlite(query, X, "rows")) == ["probability"]
    with pytest.raises(pd.errors.DatabaseError, match="no such column: source.job"):
        in_sqlite(query, X.drop(columns="job"), "rows")


def test_what_sql_cannot_read_is_refused_by_name():
    X, y = mixed()
    X["waited"], X["joined"] = X["joined"] - X["joined"].min(), X["joined"].dt.strftime("%d/%m/%Y")
    classifier = ml.LogisticClassifier().fit(X, y)
    with pytest.raises(
        ValueError, match="'joined' holds dates as %d/%m/%Y.*\n.*'waited' holds dur"
    ):
        classifier.to_sql()
    with pytest.raises(ValueError, match="table must be a name"):
        classifier.to_sql(X)
    with pytest.raises(ValueError, match="'x' has durations as levels"):
        fit_on(pd.to_timedelta([1, 2], "D"), categorical="x")[0].to_sql()
