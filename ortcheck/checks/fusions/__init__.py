"""Counts which patterns in a model ONNX Runtime fuses, explains those it does not, and rewrites them to fuse."""
