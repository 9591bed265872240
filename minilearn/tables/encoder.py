"""`TableEncoder`: the scikit-learn face of an encoding."""

from __future__ import annotations

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from minilearn import arrays
from minilearn.arrays import Array, Matrix, listing
from minilearn.partitions import Partitions, Whole, map_rows, pieces_of
from minilearn.tables import flags, survey
from minilearn.tables.encoding import Encoding
from minilearn.tables.labels import Labels, NotClasses
from minilearn.tables.table import Table


class TakesTables(BaseEstimator):
    """What the encoder and the classifier both tell scikit-learn about their input."""

    encoding_: Encoding

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = True, not self.curves
        return tags

    @property
    def n_features_in_(self) -> int:
        return len(self.encoding_.names)

    @property
    def feature_names_in_(self) -> Array:
        names = self.encoding_.names
        if not self.encoding_.by_name or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a frame whose columns are named by text.")
        return np.array(names, dtype=object)

    @property
    def columns_(self) -> pd.DataFrame:
        """How each input column was treated and why, its number of terms, and any flag."""
        encoding, numbers = self.encoding_, self.encoding_.numbers
        treatment = ["ignored"] * len(encoding.names)
        for j, i in enumerate(numbers.columns):
            if numbers.spread[j] or numbers.gap_share[j]:
                treatment[i] = numbers.kinds.get(j, "number") + " curve" * (j in numbers.curves)
        for levels in encoding.categories:
            treatment[levels.column] = "category"
        index = range(len(treatment))
        columns = {
            "treatment": treatment,
            "terms": np.bincount(encoding.terms.source, minlength=len(treatment)),
            "flag": [encoding.flags.get(i, "") for i in index],
            "reason": [encoding.reasons.get(i, "by its dtype") for i in index],
        }
        return pd.DataFrame(columns, pd.Index(encoding.names, name="column", tupleize_cols=False))

    def _encode(self, X: Any) -> Matrix:
        if "encoding_" not in vars(self):
            check_is_fitted(self)
        return self.encoding_.matrix(Table(X), type(self).__name__)


class TableEncoder(TransformerMixin, TakesTables):
    """Turns a raw DataFrame into numbers that any module can read.

    Numbers and dates are standardised, and their gaps get the mean and an indicator. Text gets an
    indicator for each level but the most frequent. `categorical` names columns of codes. Levels
    with fewer than `min_count` rows, or beyond the first `max_levels`, are pooled. `curves` adds
    ramps for each number. With `standardize=False`, numbers keep their scale.
    """

    def __init__(
        self,
        categorical: Any = None,
        curves: bool = False,
        standardize: bool = True,
        min_count: float = 5,
        max_levels: int = 100,
    ) -> None:
        self.categorical = categorical
        self.curves = curves
        self.standardize = standardize
        self.min_count = min_count
        self.max_levels = max_levels

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from the training rows. `y` only serves to flag columns that give it away."""
        try:
            self.learn(pieces_of(X, y, sample_weight), labelled=y is not None)
        except NotClasses:
            self.learn(pieces_of(X, None, sample_weight), labelled=False)
        return self

    def learn(self, data: Whole | Partitions, labelled: bool) -> tuple[Any, Labels | None]:
        """`fit`, returning the checked data and its labels."""
        if not isinstance(self.curves, bool | np.bool_):
            raise ValueError(f"curves must be True or False, not {self.curves!r}.")
        settings = survey.Settings(
            self.categorical,
            self.curves,
            bool(self.standardize),
            arrays.check_amount("min_count", self.min_count),
            arrays.check_count("max_levels", self.max_levels),
        )
        data, rows = survey.prepare(data, labelled)
        encoding, labels = survey.learn(data, rows, settings)
        used = set(encoding.terms.source.tolist())
        leaks = [i for i, flag in encoding.flags.items() if flags.LEAK in flag and i in used]
        if leaks and encoding.by_name and rows >= 100:
            warnings.warn(
                f"{listing(encoding.names[i] for i in leaks)} alone gives the label away. Drop it "
                "unless it will be known when you predict.",
                stacklevel=3,
            )
        self.encoding_ = encoding
        return data, labels

    def transform(self, X: Any) -> Any:
        """A float64 array with a column for each term. Sparse stays sparse, and Dask lazy."""
        if arrays.is_dask(X):
            return map_rows(self.transform, X)
        matrix = self._encode(X)
        return matrix[:] if isinstance(matrix, arrays.LazyMatrix) else matrix.astype(float)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.array(self.encoding_.terms.names, dtype=object)
