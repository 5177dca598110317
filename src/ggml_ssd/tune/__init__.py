"""Checks each rule against stock on a card, finds where it gains there and on which engine, and tells the backend.

`worker` times one size, a `race` judges its timings, `search` spends the time, and `record` stores the `findings`.
"""
