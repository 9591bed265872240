"""`TableEncoder`, the scikit-learn transformer that learns and applies an `Encoding`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from minilearn.engine import (
    Array,
    check_amount,
    check_count,
    inputs,
    is_sparse,
    listing,
    map_parts,
    matrix,
    rows_of,
)
from minilearn.tables.reading.flags import LEAK
from minilearn.tables.reading.labels import NotClasses
from minilearn.tables.reading.readings import NUMBER
from minilearn.tables.reading.table import Table
from minilearn.tables.reading.training_rows import TrainingRows, training_rows
from minilearn.tables.terms.encoding import Encoding
from minilearn.tables.terms.survey import Settings, Survey, survey

MOST_DENSE_LEVELS = 1000  # with more in one column, `transform` returns a sparse matrix


class TakesTables(BaseEstimator):
    """The base of the encoder and the classifier: learning an encoding, and describing it."""

    encoding_: Encoding
    categorical: Any
    curves: Any
    min_count: float | None
    max_levels: int | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = True, self._curves is False
        return tags

    @property
    def _curves(self) -> Any:
        """True, False, or the name or position of one column or of several."""
        if isinstance(self.curves, bool | np.bool_):
            return bool(self.curves)
        return self.curves if self.curves is not None and np.size(self.curves) else False

    @property
    def n_features_in_(self) -> int:
        return len(self.encoding_.names)

    @property
    def feature_names_in_(self) -> Array:
        names = self.encoding_.given_names
        if not self.encoding_.by_name or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a frame whose columns are named by text.")
        return np.array(names, dtype=object)

    @property
    def columns_(self) -> pd.DataFrame:
        """How each input column was treated and why, its number of terms, and any flag."""
        encoding, numbers = self.encoding_, self.encoding_.numbers
        count, treatment = len(encoding.names), ["ignored"] * len(encoding.names)
        with_terms = {term.columns[0] for term in encoding.terms}
        for i, j in numbers.index_of.items():
            if numbers.std[j] or i in with_terms:
                kind = numbers.readings.get(j, NUMBER).kind
                treatment[i] = f"{kind} curve" if i in encoding.curves else kind
        for i in encoding.categories:
            treatment[i] = "category"
        columns = {
            "treatment": treatment,
            "terms": np.bincount(encoding.sources[encoding.reported], minlength=count)[:count],
            "flag": [encoding.flags.get(i, "") for i in range(count)],
            "reason": [encoding.reasons.get(i, "by its dtype") for i in range(count)],
        }
        return pd.DataFrame(columns, pd.Index(encoding.names, name="column", tupleize_cols=False))

    def _survey(
        self, data: TrainingRows, standardize: bool, clips: bool = True, **more: Any
    ) -> Survey:
        most = None if self.max_levels is None else check_count("max_levels", self.max_levels)
        default = 2 if clips else 0  # plain maximum likelihood neither clips nor pools
        least = default if self.min_count is None else check_amount("min_count", self.min_count)
        settings = Settings(self.categorical, self._curves, standardize, least, most, clips, **more)
        return survey(data, settings)

    def _warn_of_leaks(self, encoding: Encoding) -> None:
        leaks = [encoding.names[i] for i in sorted(encoding.flags) if LEAK in encoding.flags[i]]
        if leaks and encoding.by_name:
            warnings.warn(
                f"{listing(leaks)} alone gives the label away. Drop it unless it will be known "
                "when you predict.",
                stacklevel=3,
            )

    def _cells(self, X: Any) -> Any:
        if "encoding_" not in vars(self):  # scikit-learn's check is slow beside scoring one row
            check_is_fitted(self)
        return self.encoding_.cells(Table(X), type(self).__name__)


class TableEncoder(TransformerMixin, TakesTables):
    """Turns a raw DataFrame into numbers that any module can read.

    Numbers and dates are standardised, unless `standardize=False`, and their missing values get
    the mean and an indicator. Text gets an indicator for each level but the most frequent.
    `categorical` names columns of codes. Values with fewer than `min_count` rows (by default, those
    that occur once) or beyond the commonest `max_levels` are pooled as one level. `curves` adds
    linear ramps for every number if it is True, or else for the columns that it names.

    >>> X = pd.DataFrame({"age": [20, 40, 20, 40], "job": ["cook", "cook", "nurse", "nurse"]})
    >>> encoder = TableEncoder().fit(X)
    >>> encoder.get_feature_names_out().tolist(), encoder.transform(X)[2].tolist()
    (['age', 'job=nurse'], [-1.0, 1.0])
    """

    def __init__(
        self,
        categorical: Any = None,
        curves: Any = False,
        standardize: bool = True,
        min_count: float | None = None,
        max_levels: int | None = None,
    ) -> None:
        self.categorical = categorical
        self.curves = curves
        self.standardize = standardize
        self.min_count = min_count
        self.max_levels = max_levels

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from the training rows. `y` only serves to flag columns that give it away."""
        self._learn(X, y, sample_weight)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit` and `transform`, reading the cells only once."""
        found = self._learn(X, y, sample_weight)
        if inputs.is_dask(X):
            return self.transform(X)
        return found.cells.reduce(lambda batch: self._reported(batch.x, found.has_missing))

    def _learn(self, X: Any, y: Any, sample_weight: Any) -> Survey:
        try:
            data = training_rows(rows_of(X, y, sample_weight), labelled=y is not None)
            found = self._survey(data, bool(self.standardize))
        except NotClasses:  # in a pipeline for regression, for example
            data = training_rows(rows_of(X, None, sample_weight), labelled=False)
            found = self._survey(data, bool(self.standardize))
        self._warn_of_leaks(found.encoding)
        self.encoding_ = found.encoding
        return found

    def transform(self, X: Any) -> Any:
        """A float64 array with a column for each term. Sparse stays sparse, and Dask lazy."""
        return map_parts(lambda part: self._reported(*self._cells(part)), X)

    def _reported(self, *cells: Any) -> Any:
        """The columns of the design matrix that users see, from what `Encoding.cells` returns."""
        encoding = self.encoding_
        design = matrix(encoding.design(*cells))
        if not encoding.terms:
            return design.x.astype(float)
        if is_sparse(design.x) or any(
            len(c.means) > MOST_DENSE_LEVELS for c in encoding.categories.values()
        ):
            result = design.sparse()[:, encoding.reported]
            # Many estimators need 32-bit indices, which `csr_matrix` picks whenever they fit.
            narrow = sparse.csr_matrix((result.data, result.indices, result.indptr), result.shape)
            return type(result)(narrow)
        result = np.empty((design.x.shape[0], len(encoding.reported)))
        for rows in design.blocks(encoding.size):
            result[rows] = matrix(design.block(rows)).dense()[:, encoding.reported]
        return result

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        encoding = self.encoding_
        if input_features is not None:
            names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # checks them
            encoding = replace(encoding, given_names=names.tolist())
        return np.array(encoding.coefficient_names, dtype=object)[encoding.reported]
