"""Many models on many runtimes, with one report."""
