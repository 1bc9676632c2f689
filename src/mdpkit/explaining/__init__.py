"""A policy as a few readable rules."""
