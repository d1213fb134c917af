"""The fastest session options that are still right."""
