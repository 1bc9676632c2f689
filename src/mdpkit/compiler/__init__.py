"""Models written as Python functions.

Each loop over a model is written once, on the `primitives`, and a `Runner` runs it either compiled or as plain Python.
"""
