"""Shows a report. Text from a model stays text in every form."""
