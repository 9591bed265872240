"""The priors of the terms, and the choice of their strengths."""
