"""Pairs of columns, named or found by search."""
