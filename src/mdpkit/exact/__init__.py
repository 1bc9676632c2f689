"""The entry points of exact solving."""
