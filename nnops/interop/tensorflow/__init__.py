"""TensorFlow: its checkpoints, the cells of TensorFlow 1 in them, and SavedModels."""
