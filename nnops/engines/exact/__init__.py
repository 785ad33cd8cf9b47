"""The `exact` engine: NumPy and the C kernel, with portable bits in float32."""
