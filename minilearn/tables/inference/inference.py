"""What a classifier keeps for its summary: estimates, errors, tests and notes, but no rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from minilearn.engine import Array, NotFiniteError, listing
from minilearn.tables.fitting.aliasing import INTERCEPT, Dependencies, is_copy
from minilearn.tables.fitting.fit import Fit
from minilearn.tables.fitting.logistic import contrast_matrix
from minilearn.tables.fitting.prior import SHARED
from minilearn.tables.inference.complete_rows import RowCounts, count_rows
from minilearn.tables.inference.distributions import JointEstimate, ModelPosterior
from minilearn.tables.inference.profiles import Profile
from minilearn.tables.inference.uncertainty import Uncertainty
from minilearn.tables.inference.unshrunk import NoEstimate, fit_unshrunk
from minilearn.tables.terms.effects import missing_indicators

FIRTH, LIKELIHOOD = "Firth", "maximum likelihood"
AVERAGE_LEVEL = "at a random effect of 0, where model_coef is at its reference level"
LEFT_OUT = "no estimate: its rows are left out"
NEW_REFERENCE = "the reference level here, since the usual one has no complete rows"
NOT_PROFILED = "Wald's test and interval, since profiling was too slow or failed: fit fewer columns"


@dataclass
class Inference:
    """The summary's content. Terms, contrasts and effects are as in `uncertainty`.

    An effect with a penalised term has one joint row, which stands at the effect's first term.
    """

    method: str
    hidden: Array  # the other terms that joint rows stand for
    joint: dict[int, Array]  # by term: a joint row's p-value for each contrast
    counts: Any = None  # the complete rows of each class
    left_out: float = 0  # the incomplete rows
    missing: dict[int, float] = field(default_factory=dict)  # by input column: the rows it lacks
    caveat: str = ""  # a note for every row
    notes: dict[int, str] = field(default_factory=dict)  # by term
    effect_notes: dict[int, str] = field(default_factory=dict)
    # Four arrays of shape (terms, contrasts). Each is None if the summary has no such numbers.
    estimates: Any = None
    errors: Any = None
    degrees_of_freedom: Any = None  # of Student's t, or infinity
    widening: Any = None  # the factor for the error in tests and intervals
    profiles: dict[int, list[Profile]] = field(default_factory=dict)  # by term, then by contrast
    tests: dict[int, Array] = field(default_factory=dict)  # by effect: chi2, df and p-value
    clusters: int | None = None
    log_likelihood: float | None = None
    aic: float | None = None
    column_sums: Any = None  # see `RowCounts`
    distribution: JointEstimate | None = None
    posterior: ModelPosterior | None = None  # only if there is no `distribution`

    @staticmethod
    def of(fit: Fit) -> Inference:
        missing_flags = np.zeros(0, int) if fit.priors.l1 else missing_indicators(fit.encoding)
        counts, reason = count_rows(fit, missing_flags), ""
        try:
            with np.errstate(all="ignore"):
                found = _with_estimates(fit, missing_flags, counts)
        except NoEstimate as error:
            reason = str(error)
        except (NotFiniteError, np.linalg.LinAlgError):  # the model that predicts is still sound
            reason = "the unpenalised fit did not converge"
        if reason:
            found = replace(_outline(fit, missing_flags, counts), caveat=f"no test: {reason}")
            if fit.priors.is_likelihood and not counts.left_out:  # the classifier is unshrunk
                contrasts = contrast_matrix(fit.priors.outputs)
                found.estimates = fit.encoding.to_user_units @ fit.coefficients @ contrasts
        return found if found.distribution else replace(found, posterior=ModelPosterior.of(fit))

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Inference:
        found = Inference(**saved)
        found.profiles = {t: [Profile(**p) for p in each] for t, each in saved["profiles"].items()}
        found.distribution = saved["distribution"] and JointEstimate(**saved["distribution"])
        found.posterior = saved["posterior"] and ModelPosterior(**saved["posterior"])
        return found


def _outline(fit: Fit, missing_flags: Array, counts: RowCounts) -> Inference:
    """The parts that need no estimates: the rows of the table, and the counts of the heading."""
    encoding, untested = fit.encoding, np.full(len(fit.contrasts.classes), np.nan)
    reported, effects = encoding.reported, encoding.sources[encoding.reported]
    is_penalised = fit.priors.groups[reported] != SHARED
    is_curved = (reported < len(encoding.numbers.columns)) & np.isin(effects, effects[is_penalised])
    terms = np.flatnonzero(is_penalised | is_curved)
    first = terms[np.unique(effects[terms], return_index=True)[1]]
    missing = np.bincount(encoding.sources[missing_flags], counts.by_indicator)
    return Inference(
        LIKELIHOOD if fit.priors.is_likelihood else FIRTH,
        hidden=np.setdiff1d(terms, first),
        joint=dict.fromkeys(first.tolist(), untested),
        counts=counts.by_class.round(6),
        left_out=round(float(counts.left_out), 6),
        missing={int(column): float(missing[column]) for column in np.flatnonzero(missing)},
    )


def _with_estimates(fit: Fit, missing_flags: Array, counts: RowCounts) -> Inference:
    model, aliased = fit_unshrunk(fit, missing_flags, counts)
    known = Uncertainty(fit, model, counts.by_class.sum())
    found = _outline(fit, missing_flags, counts)
    found.estimates = np.where(model.is_free[known.columns, None], known.estimates, np.nan)
    found.errors, found.profiles = known.errors, known.profiles
    found.degrees_of_freedom, found.widening = known.degrees_of_freedom, known.widening
    found.clusters = known.sandwich.clusters if known.sandwich else None
    found.caveat, found.log_likelihood = _caveat(fit, found.clusters), model.log_likelihood()
    if fit.weight_kind == "counts":
        found.aic = 2 * (model.parameters - found.log_likelihood)
    has_rows = model.is_free[: fit.encoding.size] | counts.column_sums.any(axis=1)
    has_rows[[column for column, parts in aliased.items() if len(parts) > 1]] = True
    found.column_sums, found.distribution = counts.column_sums, JointEstimate.of(known, has_rows)

    _note_terms(found, known, aliased, missing_flags)
    reasons = {}
    for effect in np.unique(fit.encoding.sources).tolist():
        test, reasons[effect] = known.test(effect)
        found.tests[effect] = np.array(test)
        _add(found.effect_notes, effect, reasons[effect])
    for term in found.joint:
        effect = int(known.effects[term])
        _add(found.notes, term, known.describe(effect))
        _add(found.notes, term, reasons[effect])
        if fit.priors.outputs == 1:
            found.joint[term] = found.tests[effect][2:]
        elif not known.untested[term]:
            by_class = [known.penalised_test(effect, c[:, None]) for c in known.contrasts.T]
            found.joint[term] = np.array([test.p_value for test in by_class])
    return found


def _caveat(fit: Fit, clusters: int | None) -> str:
    causes = [f"{clusters:,} clusters"] if clusters else []
    causes += ["sampling weights"] if fit.weight_kind == "sampling" else []
    notes = [f"sandwich error for {' and '.join(causes)}"] if causes else []
    if fit.has_counts:
        notes.append("weights count as repeated rows")
    if fit.copies:
        notes.append(
            f"{fit.copies:,} rows were merged as copies of others (if they are real observations, "
            "pass weight_kind='counts')"
        )
    return "; ".join(notes)


def _note_terms(
    found: Inference, known: Uncertainty, aliased: Dependencies, missing_flags: Array
) -> None:
    encoding, sizes = known.fit.encoding, found.column_sums.sum(axis=1)
    is_noted = np.isin(known.columns, [*aliased, *missing_flags]) | known.is_separating
    for term in np.flatnonzero(is_noted).tolist():
        column, effect = int(known.columns[term]), int(known.effects[term])
        names, reference = encoding.coefficient_names, encoding.references[column]
        lacks_reference = reference >= 0 and not sizes[reference]
        if lacks_reference and column == np.argmax(sizes * (encoding.references == reference)):
            _add(found.notes, term, NEW_REFERENCE)
        elif column in aliased:
            parts = aliased[column]
            others = listing(names[part] for part in parts if part != INTERCEPT)
            note = f"redundant: {'a copy' if is_copy(parts) else 'a combination'} of {others}"
            note = note if others else "constant" + " in the complete rows" * bool(found.left_out)
            _add(found.notes, term, note)
            _add(found.effect_notes, effect, f"without {names[column]!r}, which is {note}")
        elif known.is_separating[term]:
            is_wald = known.needs_profile[term] and term not in known.profiles
            note = f"separating; {NOT_PROFILED}" if is_wald else "separating"
            _add(found.notes, term, note)
            _add(found.effect_notes, effect, note)
        elif not known.model.is_free[column]:
            _add(found.notes, term, LEFT_OUT)
    if known.model.means:
        _add(found.notes, len(known.columns) - 1, AVERAGE_LEVEL)
    for term in np.flatnonzero(known.untested).tolist():
        _add(found.notes, term, known.untested[term])


def _add(notes: dict[int, str], key: int, note: str) -> None:
    if note and note not in notes.get(key, ""):
        notes[key] = f"{notes[key]}; {note}" if key in notes else note
