"""PyTorch: its files, the RNNs in them, and whole live modules."""
