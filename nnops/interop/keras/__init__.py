"""Keras 2 and 3: their files and configs, read as data, and the RNNs in them."""
