"""One file for each offline tool; see `ortcheck.variants.tool`. A file whose name starts with `_` is no tool."""
