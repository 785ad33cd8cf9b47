"""The kernels of the exact engine on an NVIDIA GPU, and the means to compile and run them.

Only `compiler` and `device` import NVIDIA's packages, which the `cuda` extra brings.
"""
