"""The summary: estimates that no penalty has shrunk, with their errors and tests."""
