"""Policies: the one type, and the one reader of the forms in which users give them."""
