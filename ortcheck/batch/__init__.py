"""Checks any number of models on any number of ONNX Runtime installations, and gathers one report."""
