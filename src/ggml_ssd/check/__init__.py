"""Checks rules on a GPU, for tools/gpu-check and tools/sanitize. Each rule's spec lists its jobs.

`runner` has a `launcher` start a `worker` for each job, perhaps under compute-sanitizer. `timings` runs the
benchmarks, `report` makes the table, and `command` does it all in turn.
"""
