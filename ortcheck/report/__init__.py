"""Write the results folder, and render reports for the terminal and other formats. Nothing here runs a model."""
