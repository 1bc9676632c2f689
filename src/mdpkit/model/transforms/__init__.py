"""Functions that turn one model into another."""
