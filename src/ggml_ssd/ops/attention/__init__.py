"""Decode attention: a few queries to a long cache."""
