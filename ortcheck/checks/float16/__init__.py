"""What float16 does to a model, which nodes are at fault, and the mixed-precision model that cures it."""
