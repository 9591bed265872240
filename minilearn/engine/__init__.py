"""Where rows live, and how they are read. Nothing here knows of models."""
