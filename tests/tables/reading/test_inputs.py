"""Tables as people have them, through the public API. The oracle is the clean, typed table."""

import io
import locale
import subprocess
import sys
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minilearn as ml
from tests.tables.frames import mixed


def column(values):
    return pd.DataFrame({"x": values})


def fitted(values, **options):
    return ml.TableEncoder(standardize=False, **options).fit(column(values))


def encoded(values):
    return fitted(values).transform(column(values))


def treatment(values):
    return fitted(values).columns_["treatment"]["x"]


def continental(text, thousands="."):
    return text.translate(str.maketrans({",": thousands, ".": ","}))


# How a date is written, and the same with its day and month exchanged if that looks alike.
DATES = {
    "{0.month}/{0.day}/{0.year}": True,
    "{:%d/%m/%Y}": True,
    "{:%m/%d/%y}": True,
    "{:%d.%m.%Y}": True,
    "{:%d.%m.%y}": True,
    "{:%d-%m-%Y}": True,
    "{0.year}/{0.month}/{0.day}": False,
    "{:%Y-%m-%d}": False,
    "{0.day} {0:%b %Y}": False,
    "{0:%B} {0.day}, {0.year}": False,
    "{0:%A}, {0.day}th of {0:%B %Y}": False,
    "{:%d-%b-%y}": False,
    "{:%d%b%Y}": False,
}
TIMES = {"": "D", " {:%H:%M}": "min", " {:%H:%M:%S}": "s", " {:%I:%M:%S %p}": "s"}
AMOUNTS = [
    "{:,.2f}".format,
    "${:,.2f}".format,
    "R$ {:.2f}".format,
    "{:.2f}%".format,
    "{:.2f} kg".format,
    "{:,.2f}°C".format,
    lambda x: f"({-x:,.2f})" if x < 0 else f"{x:,.2f}",
    lambda x: f"-£{-x:,.2f}" if x < 0 else f"£{x:,.2f}",
    lambda x: f"{x:,.2f}".replace(",", "\u2019").replace("-", "\u2212"),
    lambda x: continental(f"{x:,.2f}"),
    lambda x: continental(f"{x:,.2f}", " "),
    lambda x: continental(f"{x:,.2f}\u00a0€", "\u202f"),
]


@pytest.mark.parametrize("form", DATES)
@settings(max_examples=12)
@given(
    st.lists(st.datetimes(datetime(1980, 1, 1), datetime(2025, 1, 1)), min_size=2, max_size=30),
    st.sampled_from(list(TIMES)),
    st.booleans(),
)
def test_any_spelling_of_dates_gives_the_clean_result_or_is_ambiguous(form, times, clock, early):
    times = [time.replace(day=time.day % 12 + 1) if early else time for time in times]
    clean = pd.Series(times).dt.floor(TIMES[clock])
    spelled = [form.format(time) + clock.format(time) for time in times]
    if DATES[form] and clean.dt.day.max() <= 12 and (clean.dt.day != clean.dt.month).any():
        with pytest.raises(ValueError, match="two ways.*%m.%d.*%d.%m.*date_format="):
            fitted(spelled)
    else:
        assert_array_equal(encoded(spelled), encoded(clean))


@pytest.mark.parametrize("spell", AMOUNTS)
@settings(max_examples=12)
@given(st.lists(st.integers(-(10**11), 10**11), min_size=2, max_size=40, unique=True))
def test_any_spelling_of_amounts_gives_the_clean_result_row_by_row(spell, cents):
    clean = np.array(cents) / 100
    spelled = column([spell(x) for x in clean])
    encoder, expected = fitted(spelled["x"]), encoded(clean)
    assert_array_equal(encoder.transform(spelled), expected)
    assert_array_equal(encoder.transform(spelled[-1:]), expected[-1:])


@pytest.mark.parametrize("form", ["%b-%Y", "%b-%y", "%B %Y", "%Y-%m", "%m/%Y"])
def test_months_are_their_first_day(form):
    months = pd.date_range("1985-12-01", periods=40, freq="7MS")
    assert_array_equal(encoded(months.strftime(form)), encoded(months))


@pytest.mark.parametrize("form", ["%d-%b-%y", "%m/%d/%y"])
@pytest.mark.parametrize(
    ("first", "last"), [(1940, 1999), (1915, 1999), (1932, 2024), (1995, 2045), (2024, 2030)]
)
def test_two_digit_years_stay_together_and_out_of_the_far_future(form, first, last, tmp_path):
    days = pd.date_range(f"{first}-01-01", f"{last}-12-31", 300).normalize()
    spelled, y = column(days.strftime(form)), np.arange(300) % 7 < np.arange(300) / 50
    assert_array_equal(encoded(spelled["x"]), encoded(days))
    ml.save(ml.LogisticClassifier().fit(spelled, y), tmp_path / "model")
    loaded = ml.load(tmp_path / "model")
    assert loaded.coef_.item() > 0
    assert_array_equal(loaded.predict_proba(spelled[:1]), loaded.predict_proba(column(days[:1])))


def test_a_few_scattered_two_digit_years_lie_in_the_last_hundred():
    years = [1955, 1972, 1991, 2004, 2022]
    spelled = [f"16-Mar-{year % 100:02}" for year in years]
    assert_array_equal(encoded(spelled), encoded([f"{year}-03-16" for year in years]))


@pytest.mark.parametrize("century", [18, 19])
@pytest.mark.parametrize("order", [1, -1])
def test_years_of_two_digits_and_of_four_may_share_a_column(century, order):
    spelled = ["9/19/88", f"07/10/{century}83", "2/29/80"][::order]
    clean = [f"{century}{day}" for day in ("88-09-19", "83-07-10", "80-02-29")][::order]
    assert_array_equal(encoded(spelled), encoded(clean))


def test_the_century_is_not_guessed_if_training_had_only_full_years():
    with pytest.raises(ValueError, match="'9/19/88'"):
        fitted(["9/19/1988", "07/10/1983"]).transform(column(["9/19/88"]))


@pytest.mark.parametrize("name", ["C", "de_DE.UTF-8"])
def test_am_and_pm_are_read_in_any_locale(name, request):
    request.addfinalizer(
        partial(locale.setlocale, locale.LC_TIME, locale.setlocale(locale.LC_TIME))
    )
    try:
        locale.setlocale(locale.LC_TIME, name)
    except locale.Error:
        pytest.skip(f"the locale {name} is not installed")
    spelled = [f"5/24/2009 {time}" for time in ("1:05 PM", "12:10 am", "12:15:30pm", "9:00 AM")]
    clean = [f"2009-05-24 {time}" for time in ("13:05:00", "00:10:00", "12:15:30", "09:00:00")]
    assert_array_equal(encoded(spelled), encoded(clean))


@pytest.mark.parametrize(("ordered", "last"), [(False, "2"), (True, None)])
def test_a_parquet_dictionary_of_digits_is_levels(ordered, last, tmp_path):
    X = column(pd.Categorical(["30", "1", "1", "2", last] * 9, ["30", "2", "1"], ordered))
    pq.write_table(pa.table({"x": pa.array(X["x"])}), tmp_path / "codes.parquet")
    read = pd.read_parquet(tmp_path / "codes.parquet", dtype_backend="pyarrow")
    found, expected = ml.TableEncoder().fit(read), ml.TableEncoder().fit(X)
    assert_array_equal(found.get_feature_names_out(), expected.get_feature_names_out())
    for rows in (2, 45):
        assert_array_equal(found.transform(read[:rows]), expected.transform(X[:rows]))


@pytest.mark.parametrize("time", ["24:00", "1:61", "13:05 AM", "1:05:07:09", "1:05 +9999"])
def test_a_time_that_does_not_exist_is_refused(time):
    with pytest.raises(ValueError, match="holds dates"):
        fitted(["5/24/2009 1:05", "5/25/2009"]).transform(column([f"5/24/2009 {time}"]))


def test_times_may_be_absent_zoned_or_before_the_year():
    spelled = ["May 24 2009", "Sun May 24 13:05:07 2009", "May 25, 2009 1:00 +0200", "n/a"]
    clean = ["2009-05-24 00:00:00", "2009-05-24 13:05:07", "2009-05-24 23:00:00", None]
    assert_array_equal(encoded(spelled), encoded(pd.to_datetime(clean)))


@pytest.mark.parametrize(("form", "day"), [("%d/%m/%Y", "2009-04-03"), ("%m/%d/%Y", "2009-03-04")])
def test_the_format_is_shown_saved_and_used_for_later_rows(form, day, tmp_path):
    X, y = mixed()
    X["joined"] -= pd.DateOffset(years=12)
    clean = ml.LogisticClassifier().fit(X, y)
    spelled = X.assign(joined=X["joined"].dt.strftime(form), age=X["age"].map("{} yrs".format))
    ml.save(ml.LogisticClassifier().fit(spelled, y), tmp_path / "model")
    loaded = ml.load(tmp_path / "model")
    assert form in loaded.columns_["reason"]["joined"]
    row = X[:1].assign(joined=pd.Timestamp(day))
    for same in (spelled[:1].assign(joined="03/04/2009"), row, row.assign(joined=day)):
        assert_allclose(loaded.predict_proba(same), clean.predict_proba(row), rtol=1e-9)
    with pytest.raises(ValueError, match="(?s)'age'.*'40 kg'.*'joined'.*'13/13/2009'"):
        loaded.predict(spelled[:1].assign(joined="13/13/2009", age="40 kg"))


@pytest.mark.parametrize(
    ("training", "clear", "value", "doubtful"),
    [
        (["1/1/1970", "1/1/1971"], "13/1/1970", 12, "3/4/1970"),
        (["0%", "7%"], "2,5%", 2.5, "1,200%"),
    ],
)
def test_what_training_left_open_is_not_guessed_later(training, clear, value, doubtful):
    encoder = fitted(training)
    assert encoder.transform(column([clear])).item() == value
    with pytest.raises(ValueError, match=doubtful):
        encoder.transform(column([doubtful]))


@pytest.mark.parametrize(
    "values",
    [
        ["29-14-5423", "31-77-1200", "45-13-9981"],
        ["3.4.1", "3.4.10", "3.5.12"],
        ["Junior 2021", "Senior 2021", "Junior 2022"],
        ["1:40", "2:15", "0:55"],
        ["A1", "A2", "A3"],
        ["now", "today", "never"],
        [f"{row}{seat}" for row in range(1, 9) for seat in "ABCDEF"],
    ],
)
def test_text_that_only_resembles_dates_or_amounts_is_levels(values):
    assert treatment(values * 6) == "category"


@pytest.mark.parametrize("values", [["1,200", "950"], ["1.200 kg", "5 kg"], ["$1,200", "$1.200"]])
def test_numbers_that_two_conventions_read_differently_are_refused(values):
    with pytest.raises(ValueError, match="two ways.*decimal point.*decimal comma"):
        fitted(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,200", "950", "0.5"], [1200, 950, 0.5]),
        (["1,200", "950", "0,5"], [1.2, 950, 0.5]),
        (["$52,000", "$950"], [52000, 950]),
        (["1.200", "950"], [1.2, 950]),
        (["₹12,34,567", "₹5"], [1234567, 5]),
        (["1,200.50", 7.25, 3], [1200.5, 7.25, 3]),
    ],
)
def test_one_cell_settles_the_convention(values, expected):
    assert encoded(values)[:, 0].tolist() == expected


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 cannot tell such strings apart")
def test_undecodable_bytes_are_text_like_any_other():
    assert (
        treatment(pd.Series([f"caf\udce9 {k % 600}" for k in range(6000)], dtype=object))
        == "category"
    )


def test_failed_formulas_are_missing_values():
    assert_array_equal(encoded(["1.5", "#DIV/0!", "4", "#VALUE!"]), encoded([1.5, None, 4, None]))


def test_bounds_among_whole_numbers_lose_no_cell():
    values = ["<1", *map(str, range(1, 21)), ">20"]
    rows = fitted(values * 10 + [">20"] * 90).transform(column(values))
    assert len(np.unique(rows, axis=0)) == len(values)


def test_one_error_lists_every_unreadable_column():
    X = pd.DataFrame(
        {"a": ["1/2/2020", "3/4/2020"], "ok": ["x", "y"], "b": ["1,200", "5"], "c": ["1.5", "oops"]}
    )
    with pytest.raises(ValueError, match="(?s)^3 columns.*'a'.*'b'.*'c'.*'oops'"):
        ml.TableEncoder().fit(X)


@pytest.mark.parametrize("weighted", [False, True])
def test_rows_that_are_empty_throughout_are_skipped(weighted):
    X, y = mixed()
    lines = X.assign(y=y, w=1 + X.index % 3).to_csv(index=False).splitlines()

    def fit(lines):
        frame = pd.read_csv(io.StringIO("\n".join(lines)))
        labels, weights = frame.pop("y"), frame.pop("w")
        return ml.LogisticClassifier().fit(frame, labels, weights if weighted else None)

    holed = [*lines[:50], ",,,,,,", *lines[50:], ",,,,,,"]
    assert_allclose(fit(holed).predict_proba(X), fit(lines).predict_proba(X), rtol=1e-6)
    with pytest.raises(ValueError, match="y is missing in row 302"):
        fit([*holed, "41,,,,,,1"])


@pytest.mark.parametrize("lines", [["```csv", "x,y"], ["sep=,", "x,y"], ["x,y", "kg,"]])
def test_a_line_that_is_neither_header_nor_data_gets_the_option_that_skips_it(lines):
    frame = pd.read_csv(io.StringIO("\n".join([*lines, *["1,a", "2,b"] * 9])))
    with pytest.raises(ValueError, match="skiprows="):
        ml.LogisticClassifier().fit(frame.iloc[:, :1], frame.iloc[:, -1])


def test_a_bad_cell_is_reported_in_its_own_row_though_a_sample_is_read():
    X = column(np.arange(60_000) % 7).astype(str)
    X[40_001:] = "inf"
    with pytest.raises(ValueError, match="inf in row 40001,"):
        ml.TableEncoder().fit(X)


def test_proportions_as_labels_get_advice_that_works():
    X, y, n = pd.DataFrame({"dose": [0.0, 1.0]}), np.array([0.2, 0.75]), np.array([10, 20])
    with pytest.raises(ValueError, match="successes.*failures") as error:
        ml.LogisticClassifier().fit(X, y)
    advice = "fit(" + str(error.value).partition(": fit(")[2].rstrip(".")
    names = {"fit": ml.LogisticClassifier(l2=0).fit, "pd": pd, "np": np, "X": X, "y": y, "n": n}
    assert eval(advice, names).predict_proba(X)[:, 1] == pytest.approx(y, abs=1e-4)


def test_lending_club_fits_as_it_is_read(data_folder):
    X = pd.read_csv(data_folder / "lending_club_sample.csv")
    y = X.pop("Loan.Length")
    rates = ["Interest.Rate", "Debt.To.Income.Ratio"]
    clean = X.assign(**{name: X[name].str.rstrip("%").astype(float) for name in rates})
    ours, theirs = (ml.LogisticClassifier().fit(table, y) for table in (X, clean))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(clean), rtol=1e-9)
    assert set(ours.columns_["treatment"][["FICO.Range", "Employment.Length"]]) == {"category"}


CODES = {
    "float32": np.float32([0.1, 0.2, 0.3]),
    "datetime64[D]": np.array(["2020-01-01", "2020-01-02", "NaT"], "M8[D]"),
    "datetime64[ns]": np.array(["2020-01-01", "2020-01-02", "NaT"], "M8[ns]"),
    "timedelta64": np.array([1, 2, 3], "m8[h]"),
    "Int64": pd.array([2**60, 2**60 + 1, None], "Int64"),
    "categorical": pd.Categorical(pd.array([2**60, 2**60 + 1, None], "Int64")),
    "categorical of int64": pd.Categorical.from_codes([0, 1, -1], [2**60, 2**60 + 1]),
    "objects": np.array([2**60, 2**60 + 1, None]),
}


@pytest.mark.filterwarnings("ignore:.* gives the label away")
@pytest.mark.parametrize("kind", CODES)
def test_a_level_does_not_depend_on_the_rows_that_come_with_it(kind):
    codes = np.arange(60) % 3
    values = CODES[kind][codes]
    is_array = isinstance(values, np.ndarray)
    X = values[:, None] if is_array else pd.DataFrame({0: values, 1: 0.5})
    classifier = ml.LogisticClassifier(categorical=[0]).fit(X, codes)
    for rows in (1, 3, 16, 17, 60):
        assert_array_equal(classifier.predict(X[:rows]), codes[:rows])


@pytest.mark.parametrize("levels", [[2**60, 2**60 + 1, np.nan], ["nan", 1.0, np.nan]])
def test_nor_does_a_level_in_a_list_of_lists(levels):
    X, y = [[level] for level in levels] * 20, [0, 1, 2] * 20
    classifier = ml.LogisticClassifier(categorical=[0]).fit(X, y)
    assert [classifier.predict([row])[0] for row in X[:3]] == [0, 1, 2]
    assert classifier.predict(X).tolist() == y


@pytest.mark.parametrize(
    "values",
    [
        ["0.1", " 7 ", "1e-3", "+.5", "123456789.123456789", "?", "true", "\u22122"],
        ["2024-02-29", "2024-03-01T10:00:01", "2024/03/02", "1600-01-01 01:00+02:00", "-"],
        pd.to_datetime(["2024-02-29 01:02:03.123456789", None, "1960-01-01 00:00:00.000000001"]),
        pd.to_timedelta([1, 10**15 + 1, None]),
        pd.array([2**60 + 129, 5, None], "Int64"),
        pd.array([datetime(2020, 1, 1, 5), None, datetime(2021, 1, 1)], "timestamp[ms][pyarrow]"),
        pd.array([date(2020, 1, 1), None, date(2021, 1, 1)], "date32[pyarrow]"),
        [Decimal("1.10"), None, Decimal("-7.25")],
    ],
)
def test_a_number_does_not_depend_on_the_rows_that_come_with_it(values):
    X = pd.concat([column(values)] * 9)
    encoder = fitted(X["x"])
    assert encoder.columns_["treatment"]["x"] in ("number", "date", "duration")
    many = encoder.transform(X)
    for row in range(len(values)):
        assert_array_equal(encoder.transform(X[row : row + 1])[0], many[row])
        assert_array_equal(encoder.transform({"x": X["x"].iloc[row]})[0], many[row])


@pytest.fixture(scope="module")
def typed():
    """The same table in pandas and in polars, each built from Python's own values."""
    rng = np.random.default_rng(0)

    def draw(*values):
        return [values[k] for k in rng.integers(len(values), size=200)]

    kinds = {
        "code": (draw("1", "2", "30", None), "category", pl.Categorical),
        "dose": (
            draw("3", "1", "2"),
            pd.CategoricalDtype(["3", "1", "2"], ordered=True),
            pl.Enum(["3", "1", "2"]),
        ),
        "key": (draw(2**60, 2**60 + 1, None), "Int64", pl.Int64),
        "flag": (draw(True, False, None), "boolean", pl.Boolean),
        "size": (draw(1.5, 2.5, None), float, pl.Float64),
        "word": (draw("a", "b", None), object, pl.String),
        "price": (draw(Decimal("1.25"), Decimal("9.50"), None), object, pl.Decimal(9, 2)),
        "day": (draw(date(2020, 1, 1), date(2021, 5, 3), None), "M8[s]", pl.Date),
        "wait": (draw(timedelta(1), timedelta(hours=5), None), "m8[us]", pl.Duration),
        "time": (
            draw(*pd.date_range("2020", periods=3, tz="Asia/Tokyo").to_pydatetime(), None),
            "datetime64[us, Asia/Tokyo]",
            pl.Datetime("us", "Asia/Tokyo"),
        ),
    }
    X = pd.DataFrame({name: pd.Series(own[0], dtype=own[1]) for name, own in kinds.items()})
    polars = pl.DataFrame([pl.Series(name, own[0], own[2]) for name, own in kinds.items()])
    y = np.where((X["code"] == "2") + rng.logistic(size=200) > 0, "yes", "no").tolist()
    return X, polars, y, rng.integers(1, 4, 200).tolist()


@pytest.mark.parametrize(
    ("frame", "series"),
    [
        (lambda X, polars: polars, pl.Series),
        (lambda X, polars: polars.lazy(), pl.Series),
        (lambda X, polars: polars.to_arrow(), lambda values: pa.chunked_array([values])),
        (lambda X, polars: pa.RecordBatch.from_pandas(X), pa.array),
    ],
    ids=["polars", "lazy", "table", "batch"],
)
def test_other_frames_keep_their_types(typed, frame, series):
    X, polars, y, weights = typed
    expected = ml.LogisticClassifier(0.01, categorical=["key"]).fit(X, y, weights)
    other = frame(X, polars)
    found = ml.LogisticClassifier(0.01, categorical=["key"]).fit(other, series(y), series(weights))
    pd.testing.assert_frame_equal(found.columns_, expected.columns_)
    assert set(found.columns_["treatment"][["code", "dose", "key"]]) == {"category"}
    assert_allclose(found.predict_proba(X), expected.predict_proba(X), rtol=1e-9)
    assert_array_equal(expected.predict_proba(other), expected.predict_proba(X))
    assert found.score(other, series(y)) == expected.score(X, y)
    assert repr(expected.evaluate(other, series(y))) == repr(expected.evaluate(X, y))
    pd.testing.assert_frame_equal(expected.explain(other), expected.explain(X))
    assert expected.reasons(other)["column_1"].equals(expected.reasons(X)["column_1"])
    checked = ml.LogisticClassifier(0.01).fit(X, y, validation=(other, series(y))).history_
    assert checked[-1]["val_loss"] == pytest.approx(
        ml.LogisticClassifier(0.01).fit(X, y).scores_on(X, y)("log_loss"), rel=1e-4
    )


@pytest.mark.parametrize("frame", [pl.DataFrame, pl.LazyFrame, pa.table])
def test_a_trainer_matches_other_frames_by_name(frame):
    a, b = np.random.default_rng(0).normal(size=(2, 50))
    model, y = ml.Sequential(ml.Linear(2, rng=0), ml.Sigmoid()), a > b
    trainer = ml.Trainer(model, ml.BCELoss(), ml.Newton(), metrics=["accuracy"])
    turned = frame({"b": b, "a": a})
    history = trainer.fit(frame({"a": a, "b": b}), y, l2=1e-6, validation=(turned, pl.Series(y)))
    assert history[-1]["val_accuracy"] == 1
    assert_array_equal(trainer.predict(turned), y)


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 cannot hide pyarrow")
def test_polars_needs_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import datetime, polars as pl, minilearn as ml
X = pl.DataFrame({
    "code": pl.Series(["1", "2", None] * 9, dtype=pl.Categorical),
    "dose": pl.Series(["1", "2", None] * 9, dtype=pl.Enum(["2", "1"])),
    "count": [1, None, 3] * 9,
    "price": ["$1,200.50", None, "($3)"] * 9,
    "day": ["24/5/2009 1:30", None, "3/4/2009"] * 9,
    "time": [datetime.datetime(2020, 1, k, tzinfo=datetime.UTC) for k in range(1, 28)],
})
encoder = ml.TableEncoder(standardize=False).fit(X)
price = list(encoder.get_feature_names_out()).index("price")
print(*encoder.columns_["treatment"], encoder.transform(X)[2, price])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "category category number number date date -3.0", result.stderr


def test_numbers_may_come_as_a_categorical_at_prediction():
    X, encoder = column(pd.Categorical(np.float32([0.1, 0.7] * 20))), fitted([0.0, 1.0])
    for rows in (2, 40):
        assert encoder.transform(X[:rows])[0, 0] == float(np.float32(0.1))


def test_dicts_are_taken_at_prediction(typed):
    X, polars, y, _ = typed
    classifier = ml.LogisticClassifier(0.01, categorical=["key"]).fit(X, y)
    expected, records = classifier.predict_proba(X), polars.to_dicts()
    assert_allclose(classifier.predict_proba(records), expected, rtol=1e-12)
    assert_allclose(classifier.predict_proba(records[3]), expected[3:4], rtol=1e-12)
    assert_allclose(classifier.predict_proba(polars.to_dict(as_series=False)), expected, rtol=1e-12)
    with pytest.raises(ValueError, match="missing the column 'dose'"):
        classifier.predict({name: cell for name, cell in records[0].items() if name != "dose"})


@pytest.mark.parametrize("settling_row", [0, 45, 89])
def test_dask_reads_as_memory_whichever_partition_settles_it(settling_row):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "day": [f"{d}/{m}/2020" for d, m in rng.integers(1, 13, (90, 2))],
            "amount": [f"{a},{b}" for a, b in rng.integers(100, 999, (90, 2))],
            "zip": rng.choice(["10001", "94110"], 90),
            "late": "?",
        }
    )
    X.loc[settling_row] = ["13/1/2020", "0,5", "02134", "5%"]
    memory = ml.TableEncoder().fit(X)
    spread = ml.TableEncoder().fit(dd.from_pandas(X, npartitions=3))
    assert list(spread.columns_["treatment"]) == ["date", "number", "category", "number"]
    pd.testing.assert_frame_equal(spread.columns_, memory.columns_)
    assert_allclose(spread.transform(X), memory.transform(X), atol=1e-9)


def test_partitions_that_each_read_their_own_way_are_refused():
    X = column(["13/1/2020", "14/1/2020", "1/13/2020", "1/14/2020"])
    for table in (X, dd.from_pandas(X, npartitions=2)):
        with pytest.raises(ValueError, match="Column 'x' holds dates"):
            ml.TableEncoder().fit(table)


def test_late_cells_settle_more_values_than_are_counted():
    values = [f"{k // 1000 + 1},{k % 1000:03}" for k in range(250_000)]
    values += [f"0,{k}" for k in range(10)]
    for table in (column(values), dd.from_pandas(column(values), npartitions=2)):
        encoder = ml.TableEncoder(standardize=False).fit(table)
        assert encoder.transform(column(["1,250"])).item() == 1.25


def test_a_stray_cell_in_a_long_column_of_amounts_is_refused():
    values = [f"${k / 100:,.2f}" for k in range(60_000)]
    values[40_001] = "12 EUR"
    with pytest.raises(ValueError, match="Column 'x' holds numbers.*12 EUR"):
        fitted(values)
