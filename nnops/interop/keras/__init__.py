"""Keras 2 and 3: their files and configs, read as data, the RNNs in them, and an op as a layer."""
