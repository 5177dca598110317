"""Attention: the rules decode_attention, which has a C API too, and prefill_attention."""
