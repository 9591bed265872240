"""One file format for modules, classifiers and checkpoints. docs/saving.md describes it."""
