"""The `exact` engine: float32 with the same bits on any CPU or NVIDIA GPU."""
