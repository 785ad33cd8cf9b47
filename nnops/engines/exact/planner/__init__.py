"""From a program to kernel calls over buffers, for any shapes at once.

Sizes stay symbolic, so planning is done once, and a new shape costs only some integer arithmetic.
"""
