"""Checks the model as a server runs it: one session, several threads, repeated requests, batches and padding."""
