"""Passes: each takes a graph or a program and gives another, or facts about it."""
