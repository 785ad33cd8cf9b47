"""The `torch` engine: training and inference on CUDA, with each step captured as a CUDA graph."""
