"""Render a report for the terminal, HTML, Markdown and JUnit. Text from a model is escaped in every format."""
