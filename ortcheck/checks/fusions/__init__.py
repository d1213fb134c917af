"""Which of a model's patterns were fused, why the others were not, and the model in which they are."""
