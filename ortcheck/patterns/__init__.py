"""What the files in `rules/fusions/` find their sites with, and write them anew with. Nothing here runs a trial."""
