"""Sampling on the card: the rule sampler. It runs only in a host."""
