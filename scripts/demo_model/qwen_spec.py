"""The sizes of the small Qwen3.5. Its heads are as wide as the real ones."""

from ssd_gguf.spec import Attention, Family, ModelSpec, Ssm

# With one key head, transformers and llama.cpp agree on the order of the value heads.
SSM = Ssm(n_head=2, head_dim=128, d_state=128, n_group=1)
ATTENTION = Attention(n_head=2, n_head_kv=1, head_dim=256, rope_base=1e7, n_rotated=64)
SPEC = ModelSpec(Family.QWEN35, "GGG*", 128, 1024, SSM, ATTENTION, 256, tied_output=True, norm_eps=1e-6, n_ctx=4096)
