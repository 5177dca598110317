"""Mamba-2: the rule scan, and mixer and short_mixer, which take all that lies between a layer's projections."""
