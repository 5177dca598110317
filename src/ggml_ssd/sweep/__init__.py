"""Sweeps over ubatches, prompts, depths, experts on the CPU and counts of sequences, stock against the backend.

plan -> measure (through the two benches) -> results, which `store` keeps -> advice -> report, compare and chart.
"""
