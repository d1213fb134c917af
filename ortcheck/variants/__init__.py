"""The ways to run a model: under session options, after an offline tool, or as a recording of another run."""
