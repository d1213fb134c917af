"""From faults and fixes to the results folder and each rendering. Nothing here runs a model."""
