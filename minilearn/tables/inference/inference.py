"""What a fit keeps for its summary: estimates, errors, tests and notes, but no rows."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from minilearn.engine.checks import Array, NotFiniteError, listing
from minilearn.engine.rows import Batch
from minilearn.tables.fitted import Fit
from minilearn.tables.fitting.priors.prior import SHARED
from minilearn.tables.inference.aliasing import is_copy
from minilearn.tables.inference.clusters import check_clusters
from minilearn.tables.inference.likelihood import NOT_CONVERGED, NoEstimate
from minilearn.tables.inference.uncertainty import Uncertainty
from minilearn.tables.inference.unshrunk import Unshrunk, unshrunk

FIRTH, LIKELIHOOD = "Firth", "maximum likelihood"
AVERAGE_LEVEL = "at a random effect of 0, where model_coef is at its reference level"
GAPS = "gaps predicted from the other columns"


@dataclass
class Inference:
    """A place is a row of `Encoding.to_own_units`: a reported coefficient, or last the intercept.

    Estimates are of each class against the first. An effect is a number in `Encoding.effects`.
    """

    method: str
    hidden: Array  # the places that a joint row stands for, besides its own
    joint: dict[int, Array]  # the p-values of each joint row, by its place
    estimates: Array | None = None  # (places, classes - 1)
    errors: Array | None = None
    freedom: Array | None = None  # of Student's t, for clustered errors
    widening: Array | None = None  # the factor for those in tests and intervals
    tests: dict[int, Array] = field(default_factory=dict)  # chi2, df and p-value, by effect
    notes: dict[int, str] = field(default_factory=dict)  # by place
    effect_notes: dict[int, str] = field(default_factory=dict)
    caveat: str = ""  # the note of every row
    counts: Array | None = None  # of the rows of each class
    clusters: int | None = None
    log_likelihood: float | None = None
    aic: float | None = None

    @staticmethod
    def of(fit: Fit) -> Inference:
        check_clusters(fit.objective.rows)
        hidden, joint = _joint_rows(fit)
        untested = np.full(len(fit.contrasts.classes), np.nan)
        method = LIKELIHOOD if fit.priors.is_likelihood else FIRTH
        counts = _class_counts(fit)
        try:
            found = Inference(method, hidden, dict.fromkeys(joint, untested), counts=counts)
            with np.errstate(all="ignore"):
                found._measure(fit, unshrunk(fit))
            return found
        except NoEstimate as reason:
            caveat = f"no test: {reason}"
        except (NotFiniteError, np.linalg.LinAlgError):  # the model that predicts is still sound
            caveat = f"no test: {NOT_CONVERGED}"
        own = fit.encoding.to_own_units @ fit.coefficients
        own = own if own.shape[1] == 1 else own[:, 1:] - own[:, :1]
        estimates, tests = own if fit.priors.is_likelihood else None, dict.fromkeys(joint, untested)
        return Inference(method, hidden, tests, estimates, caveat=caveat, counts=counts)

    def _measure(self, fit: Fit, model: Unshrunk) -> None:
        assert self.counts is not None
        encoding, known = fit.encoding, Uncertainty(fit, model, self.counts.sum())
        self.estimates, self.errors = known.estimates, known.errors
        self.log_likelihood = float(model.optimum.log_likelihood)
        if fit.weight_kind == "counts":
            self.aic = 2 * (known.parameters - self.log_likelihood)
        if known.sandwich:
            self.clusters = known.sandwich.clusters
            if self.clusters:
                self.freedom, self.widening = known.effective - 1, known.widening
            causes = [f"{self.clusters:,} clusters"] if self.clusters else []
            causes += ["sampling weights"] * (fit.weight_kind == "sampling")
            self.caveat = f"sandwich error for {' and '.join(causes)}"
        if fit.weight_kind == "counts" and fit.priors.total > fit.objective.rows.shape[0]:
            self.caveat = "; ".join(filter(None, [self.caveat, "weights count as repeated rows"]))
        self._note_terms(fit, model, known)
        for effect in np.unique(encoding.sources).tolist():
            test, why = known.test(effect)
            self.tests[effect] = np.array(test)
            _add(self.effect_notes, effect, why)
        for place in self.joint:
            effect = int(encoding.sources[encoding.reported[place]])
            self.joint[place], description = known.joint_row(place)
            _add(self.notes, place, description)
            if np.isnan(self.joint[place]).any():
                _add(self.notes, place, known.why_untested(effect))

    def _note_terms(self, fit: Fit, model: Unshrunk, known: Uncertainty) -> None:
        encoding, names = fit.encoding, fit.encoding.coefficient_names
        noted = [*model.redundant, *np.flatnonzero(model.separating), *model.imputed]
        for place in np.flatnonzero(np.isin(encoding.reported, noted)).tolist():
            effect = int(encoding.sources[entry := int(encoding.reported[place])])
            if (parts := model.redundant.get(entry)) is not None:
                others = listing(names[part] for part in parts if part < encoding.size)
                kind = "a copy" if is_copy(parts) else "a combination"
                note = f"redundant: {kind} of {others}" if others else "constant"
                _add(self.notes, place, note)
                _add(self.effect_notes, effect, f"without {names[entry]!r}, which is {note}")
            if model.separating[entry]:
                _add(self.notes, place, "separating")
                _add(self.effect_notes, effect, "separating")
            if entry in model.imputed:
                _add(self.notes, place, GAPS)
                _add(self.effect_notes, effect, GAPS)
        if known.is_level.any():
            _add(self.notes, len(encoding.reported), AVERAGE_LEVEL)
        for place, why in known.untested.items():
            _add(self.notes, place, why)

    def to_saved(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in KEYS} | {"widening": self.widening}

    @staticmethod
    def from_saved(saved: dict[str, Any]) -> Inference:
        return Inference(**{key: saved[key] for key in KEYS}, widening=saved.get("widening"))


KEYS = (
    *("method", "hidden", "joint", "estimates", "errors", "freedom", "tests", "notes"),
    *("effect_notes", "caveat", "counts", "clusters", "log_likelihood", "aic"),
)


def _add(notes: dict[int, str], key: int, note: str) -> None:
    if note and note not in notes.get(key, ""):
        notes[key] = f"{notes[key]}; {note}" if key in notes else note


def _joint_rows(fit: Fit) -> tuple[Array, list[int]]:
    """An effect with a penalised term has one row, at its first place, for that and its line."""
    reported, is_penalised = fit.encoding.reported, fit.priors.groups != SHARED
    sources = fit.encoding.sources[reported]
    is_line = reported < len(fit.encoding.numbers.columns)
    is_joint = is_penalised[reported] | (
        is_line & np.isin(sources, sources[is_penalised[reported]])
    )
    places = np.flatnonzero(is_joint)
    first = places[np.unique(sources[places], return_index=True)[1]]
    return np.setdiff1d(places, first), first.tolist()


def _class_counts(fit: Fit) -> Array:
    """A count weight stands for that many rows, and a sampling weight for one."""
    if fit.weight_kind == "counts":
        return (fit.labels.shares * fit.priors.total).round(6)
    return fit.objective.rows.sum(partial(_count_classes, len(fit.labels.shares)))


def _count_classes(classes: int, block: Batch) -> Array:
    return np.bincount(block.y[:, 0].astype(int), block.weights > 0, classes)
