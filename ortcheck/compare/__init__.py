"""From a `Comparison` to a `Judgement`: start at `comparison.py` and `judge.py`. `docs/judge.md` has the method."""
