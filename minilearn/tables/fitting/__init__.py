"""The fit of a classifier, its priors and its reports."""
