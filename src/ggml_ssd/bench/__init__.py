"""The driver of `ggml-ssd bench`, over a rule's spec.

`driver` chooses the rows and the columns. A `runner` checks each column and hands it to `timing`, in this process or in
a `remote` one, and `report` makes the table. Columns outside the host are captured by `replay`.
"""
