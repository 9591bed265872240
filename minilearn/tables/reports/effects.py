"""One column's or pair's effect on the log-odds over its values, with a 95% interval."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import ndtri

from minilearn.engine import Array
from minilearn.tables.reading.levels import MISSING
from minilearn.tables.reports.results import Results, wald
from minilearn.tables.terms.effects import effect_grid

ALPHA = 0.05


def effect_table(results: Results, effect: int) -> pd.DataFrame:
    """`effect` is the predicting model's, measured from the average training row.

    The interval is the summary's, so it is centred on an unshrunk estimate. If the summary has
    no estimates, it is the posterior interval of the predicting model.
    """
    encoding, contrasts = results.encoding, results.contrasts
    shown, design = effect_grid(encoding, encoding.effects[effect])
    axes = {name: values for name, values in shown.items() if name != "note"}
    columns = np.flatnonzero(encoding.sources == effect)
    means, tables = encoding.means[columns], []
    for contrast, name in enumerate(contrasts.classes):
        weights = results.coefficients[columns] @ contrasts.matrix[:, contrast]
        values = design @ weights - means @ weights
        if posterior := results.inference.posterior:
            errors = np.sqrt(posterior.effect_variances(effect, contrast, columns, design, means))
            _, low, high = wald(values, errors, np.inf, ALPHA)
        else:
            low, high = _summary_interval(results, effect, contrast, design)
            if "second_value" in shown:  # a pair's columns are centred, so they mark no rows
                cells = pd.DataFrame(axes)
                is_missing = (cells.isna() | cells.isin([MISSING])).any(axis=1).to_numpy()
                low[is_missing] = high[is_missing] = np.nan
        band = {"effect": values, "ci_low": low, "ci_high": high}
        tables.append(pd.DataFrame({"class": name} | axes | band | shown))
    return pd.concat(tables, ignore_index=True)


def _summary_interval(
    results: Results, effect: int, contrast: int, design: sparse.csr_array
) -> Array:
    """The ends of the summary's interval at each row of the effect's `design`."""
    encoding, inference, known = results.encoding, results.inference, results.distribution("effect")
    columns = np.flatnonzero(encoding.sources == effect)
    indices = columns * known.coefficients.shape[1] + contrast
    selection = sparse.eye_array(known.coefficients.size, format="csr")[indices]
    rows, centre = design @ selection, encoding.means[columns] @ selection
    estimates = rows @ known.coefficients.ravel() - centre @ known.coefficients.ravel()

    terms = np.flatnonzero(encoding.sources[encoding.reported] == effect)
    is_free = np.isfinite(inference.estimates[terms, contrast])
    is_unknown = ~known.has_rows[columns] | np.isin(columns, encoding.reported[terms[~is_free]])
    is_unknown &= len(encoding.effects[effect]) == 1
    estimates[(abs(design) @ is_unknown > 0) | ~is_free.any()] = np.nan
    terms = terms[is_free]
    widening = inference.widening[terms, contrast].max(initial=1)
    df = inference.degrees_of_freedom[terms, contrast].min(initial=np.inf)
    if is_withheld(results)[terms].any():
        widening = np.nan
    _, low, high = wald(estimates, widening * np.sqrt(known.variances(rows, centre)), df, ALPHA)

    if len(terms) == 1 and (profiles := inference.profiles.get(terms[0])):
        # The effect is a multiple of this one term, unless a product also contributes to the term.
        column, combination = (
            encoding.reported[terms[0]],
            encoding.to_user_units[terms].toarray()[0],
        )
        if set(np.flatnonzero(combination)) <= set(columns):
            multiples = design.toarray()[:, columns == column] - encoding.means[column]
            ends = [profiles[contrast].value_at(side * ndtri(ALPHA / 2)) for side in (1, -1)]
            distances = np.subtract(ends, inference.estimates[terms[0], contrast])
            low, high = estimates + (multiples / combination[column] * distances).T
    return np.sort([results.sign * low, results.sign * high], axis=0)


def is_withheld(results: Results) -> Array:
    """For each term, whether the summary estimates it and yet has no valid error for it."""
    inference = results.inference
    withheld = np.isfinite(inference.estimates[:, 0]) & np.isnan(inference.errors[:, 0])
    withheld[[*inference.hidden, *inference.joint]] = False  # their errors are only not shown
    return withheld
