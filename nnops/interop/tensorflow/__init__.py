"""TensorFlow: its checkpoints, and the cells of TensorFlow 1 in them."""
