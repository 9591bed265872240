"""A million spelled dates and amounts, beside the pandas calls that a user would write."""

import numpy as np
import pandas as pd

import minilearn as ml
from benchmarks.common import best_times, print_header, print_row

ROWS = 1_000_000


def columns():
    """For each spelling, the text and the way to clean it by hand."""
    rng = np.random.default_rng(0)
    times = pd.Series(np.datetime64("2010-01-01", "s") + rng.integers(3 * 10**8, size=ROWS))
    amounts = pd.Series(rng.lognormal(8, 1, ROWS))
    for form in ("%m/%d/%Y", "%d %b %Y", "%d.%m.%Y %H:%M:%S"):
        yield times.dt.strftime(form), lambda x, form=form: pd.to_datetime(x, format=form)
    yield (
        amounts.map("${:,.2f}".format),
        lambda x: x.str.replace("$", "").str.replace(",", "").astype(float),
    )
    yield (
        amounts.map("{:,.2f}".format).str.translate(str.maketrans(",.", ".,")),
        lambda x: x.str.replace(".", "").str.replace(",", ".").astype(float),
    )
    yield (amounts / 100).map("{:.1f}%".format), lambda x: x.str.rstrip("%").astype(float)


def compare(text, clean):
    """Both sides end with the same encoded matrix."""
    X = text.to_frame("x")

    def by_hand():
        return clean(text).to_frame("x")

    ours, theirs = ml.TableEncoder().fit(X), ml.TableEncoder().fit(by_hand())
    assert np.array_equal(ours.transform(X), theirs.transform(by_hand()))
    jobs = (
        lambda: ours.transform(X),
        lambda: theirs.transform(by_hand()),
        lambda: ml.TableEncoder().fit_transform(X),
        lambda: ml.TableEncoder().fit_transform(by_hand()),
    )
    a, b, c, d = best_times(dict(enumerate(jobs)), 2).values()
    pairs = (f"{x:.2f} s against {y:.2f} s: **{x / y:.1f}x**" for x, y in ((a, b), (c, d)))
    print_row(f"`{text[0]}`", *pairs)


if __name__ == "__main__":
    print_header("spelling", "`transform`, against pandas first", "`fit_transform`, likewise")
    for text, clean in columns():
        compare(text, clean)
