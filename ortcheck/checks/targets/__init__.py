"""The check of `--target`: the model in a browser, on Arm, or on an x86 CPU with only AVX2."""
