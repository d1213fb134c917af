"""One check of one model: runs the checks, reaches the verdict, and writes and proves the fixes."""
