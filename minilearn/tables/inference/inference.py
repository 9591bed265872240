"""What a classifier keeps for its summary: estimates, errors, tests and notes, but no rows."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from minilearn.engine import Array, NotFiniteError, listing
from minilearn.tables.fitting.aliasing import INTERCEPT, is_copy
from minilearn.tables.fitting.fitted import Fit
from minilearn.tables.fitting.logistic import contrast_matrix
from minilearn.tables.fitting.priors.prior import SHARED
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
NOT_PROFILED = "Wald's test and interval, since its profile was too hard to compute"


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
        indicators = np.zeros(0, int) if fit.priors.l1 else missing_indicators(fit.encoding)
        counts = count_rows(fit, indicators)
        try:
            if fit.priors.l1:
                raise NoEstimate("L1 chose the terms from these rows")
            with np.errstate(all="ignore"):
                model = fit_unshrunk(fit, indicators, counts)
                known = Uncertainty(fit, model, counts.by_class.sum())
                found = _with_estimates(
                    _outline(fit, indicators, counts), known, indicators, counts
                )
        except NoEstimate as reason:
            found = _without_estimates(fit, indicators, counts, str(reason))
        except (NotFiniteError, np.linalg.LinAlgError):  # the model that predicts is still sound
            found = _without_estimates(
                fit, indicators, counts, "the unpenalised fit did not converge"
            )
        return found if found.distribution else replace(found, posterior=ModelPosterior.of(fit))

    def to_saved(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Inference:
        found = Inference(**saved)
        found.profiles = {t: [Profile(**p) for p in each] for t, each in saved["profiles"].items()}
        found.distribution = saved["distribution"] and JointEstimate(**saved["distribution"])
        found.posterior = saved["posterior"] and ModelPosterior(**saved["posterior"])
        return found


def _outline(fit: Fit, indicators: Array, counts: RowCounts) -> Inference:
    """The parts that need no estimates: the rows of the table, and the counts of the heading."""
    encoding, untested = fit.encoding, np.full(len(fit.contrasts.classes), np.nan)
    reported, effects = encoding.reported, encoding.sources[encoding.reported]
    is_penalised = fit.priors.groups[reported] != SHARED
    is_curved = (reported < len(encoding.numbers.columns)) & np.isin(effects, effects[is_penalised])
    terms = np.flatnonzero(is_penalised | is_curved)
    first = terms[np.unique(effects[terms], return_index=True)[1]]
    missing = np.bincount(encoding.sources[indicators], counts.by_indicator)
    return Inference(
        LIKELIHOOD if fit.priors.is_likelihood else FIRTH,
        hidden=np.setdiff1d(terms, first),
        joint=dict.fromkeys(first.tolist(), untested),
        counts=counts.by_class.round(6),
        left_out=round(float(counts.left_out), 6),
        missing={int(column): float(missing[column]) for column in np.flatnonzero(missing)},
    )


def _without_estimates(fit: Fit, indicators: Array, counts: RowCounts, reason: str) -> Inference:
    found = replace(_outline(fit, indicators, counts), caveat=f"no test: {reason}")
    if fit.priors.is_likelihood and not counts.left_out:  # the classifier itself is unshrunk
        contrasts = contrast_matrix(fit.priors.outputs)
        found.estimates = fit.encoding.to_user_units @ fit.coefficients @ contrasts
    return found


def _with_estimates(
    found: Inference, known: Uncertainty, indicators: Array, counts: RowCounts
) -> Inference:
    fit, model = known.fit, known.model
    found.estimates = np.where(known.is_free[known.columns, None], known.estimates, np.nan)
    found.errors, found.profiles = known.errors, known.profiles
    found.degrees_of_freedom, found.widening = known.degrees_of_freedom, known.widening
    found.clusters = known.sandwich.clusters if known.sandwich else None
    found.caveat = _caveat(fit, found.clusters)
    found.log_likelihood = model.likelihood.log_likelihood(model.maximum)
    if fit.weight_kind == "counts":
        found.aic = 2 * (known.parameters - found.log_likelihood)
    found.column_sums, found.distribution = counts.column_sums, JointEstimate.of(known, counts)

    _note_terms(found, known, indicators)
    for effect in np.unique(fit.encoding.sources).tolist():
        test, reason = known.test(effect)
        found.tests[effect] = np.array(test)
        _add(found.effect_notes, effect, reason)
    for term in found.joint:
        found.joint[term], description = known.joint_row(effect := int(known.effects[term]))
        _add(found.notes, term, description)
        if np.isnan(found.joint[term]).any():
            _add(found.notes, term, known.why_untested(effect))
    return found


def _caveat(fit: Fit, clusters: int | None) -> str:
    causes = [f"{clusters:,} clusters"] if clusters else []
    causes += ["sampling weights"] if fit.weight_kind == "sampling" else []
    notes = [f"sandwich error for {' and '.join(causes)}"] if causes else []
    if fit.weight_kind == "counts" and fit.priors.total > fit.objective.rows.shape[0]:
        notes.append("weights count as repeated rows")
    if fit.copies:
        notes.append(
            f"{fit.copies:,} rows were merged as copies of others (if they are real observations, "
            "pass weight_kind='counts')"
        )
    return "; ".join(notes)


def _note_terms(found: Inference, known: Uncertainty, indicators: Array) -> None:
    model, names = known.model, known.fit.encoding.coefficient_names
    is_noted = np.isin(known.columns, [*model.aliased, *indicators]) | known.is_separating
    for term in np.flatnonzero(is_noted).tolist():
        column, effect = int(known.columns[term]), int(known.effects[term])
        if column in model.references:
            _add(found.notes, term, NEW_REFERENCE)
        elif column in model.aliased:
            parts = model.aliased[column]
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
        elif not known.is_free[column]:
            _add(found.notes, term, LEFT_OUT)
    if model.random_effects:
        _add(found.notes, len(known.columns) - 1, AVERAGE_LEVEL)
    for term, reason in known.untested.items():
        _add(found.notes, term, reason)


def _add(notes: dict[int, str], key: int, note: str) -> None:
    if note and note not in notes.get(key, ""):
        notes[key] = f"{notes[key]}; {note}" if key in notes else note
