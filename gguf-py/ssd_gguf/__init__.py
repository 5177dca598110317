"""GGUF files of Mamba-2 models: `convert` makes them from checkpoints, `synth` from random numbers.

Both describe the model as a `spec.ModelSpec`. That alone decides the file's tensors (`layout`), their types
(`file_types`) and its keys (`metadata`), so the two differ only in the bytes they hand to `writer`.
"""
