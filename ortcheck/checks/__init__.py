"""The checks: one folder for each question, with its algorithm, its findings and their wording."""
