"""Sweeps of llama-bench over ubatch sizes, stock against the backend.

plan -> measure (through llama_bench) -> results, which `store` keeps -> advice -> report, compare and chart.
"""
