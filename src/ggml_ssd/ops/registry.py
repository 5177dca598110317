"""The list of rules, for `ggml-ssd bench`, `ggml-ssd tune` and tools/gpu-check."""

from pkgutil import resolve_name

from ggml_ssd.spec import Card, Spec, Trial

# Each rule's name on the command line, and its spec. `ggml-ssd bench` times the first unless another is named.
SPECS = {
    "scan": "mamba2.spec:ScanSpec",
    "mixer": "mamba2.spec:MixerSpec",
    "short-mixer": "mamba2.spec:ShortMixerSpec",
    "delta-net": "delta_net.spec:DeltaNetSpec",
    "short-delta-net": "delta_net.spec:ShortDeltaNetSpec",
    "projection": "linear.spec:ProjectionSpec",
    "skinny": "linear.spec:SkinnySpec",
    "router": "moe.spec:RouterSpec",
    "experts": "moe.spec:ExpertsSpec",
    "skinny-experts": "moe.spec:SkinnyExpertsSpec",
    "attention": "attention.spec:DecodeSpec",
    "prefill-attention": "attention.spec:PrefillSpec",
    "indexer": "indexer.spec:IndexerSpec",
    "sampler": "sampler.spec:SamplerSpec",
}


def specs() -> dict[str, Spec]:
    return {name: resolve_name(f"ggml_ssd.ops.{home}")(name) for name, home in SPECS.items()}


def trials(card: Card) -> list[Trial]:
    return [trial for spec in specs().values() if spec.runs_on(card) for trial in spec.trials(card)]
