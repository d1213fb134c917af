"""The checks of files that ONNX Runtime saved after optimizing them: CPU-specific `.onnx` files, and `.ort` files."""
