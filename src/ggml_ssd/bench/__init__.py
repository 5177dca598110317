"""Times one scan: stock's, ours inside the host and through the C API, mamba_ssm's, and the memory floor.

`columns` opens the sources that exist here (`in_host`, `direct`, `peer`). For each workload, `measure` has them prepare
contenders, checks each, and hands them to `timing`. `mixer` does the same for a whole mixer in the host. `report`
makes the table.
"""
