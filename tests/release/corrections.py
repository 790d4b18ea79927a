"""The model folders that a release got wrong in silence, by their names in its recording.

`tests/clients/test_folders.py` holds each of these kinds to transformers.
"""

from typing import NamedTuple


class Corrections(NamedTuple):
    # These have tensors that nothing reads. They are refused, and keep their bits with `--allow-unused-weights`.
    unused_weights: tuple[str, ...] = ()
    # These now give what transformers gives, so they must have another fingerprint.
    other_results: tuple[str, ...] = ()
    # transformers serves these, and the release refused them.
    now_served: tuple[str, ...] = ()

    def names(self) -> set[str]:
        return {name for kind in self for name in kind}


BY_RELEASE = {
    "98b08ec": Corrections(
        unused_weights=(
            "llama3 with a spare tensor",
            "llama3 with {attention_bias: false}",
            "llama3 with {attention_bias: null, rope_scaling: null, rope_theta: (gone), rms_norm_eps: 1e-05}",
            "llama3 with {num_hidden_layers: 2, max_position_embeddings: 100, architectures: []}",
        ),
        other_results=(
            # The stored head was dropped.
            "mistral with {tie_word_embeddings: true}",
            "qwen3 with {tie_word_embeddings: true, rms_norm_eps: 0.01, rope_parameters: (gone)}",
            # `rope_scaling` was ignored beside `rope_parameters`.
            "llama3 with {rope_parameters: {rope_theta: 700.5, partial_rotary_factor: 1.0}}",
            (
                "llama3 with {rope_parameters: {rope_type: llama3, factor: 32, low_freq_factor: 1, high_freq_factor: 4, "
                "original_max_position_embeddings: 64, rope_theta: 700}}"
            ),
            # The map's tokens lost to those of tokenizer_config.json.
            "llama3 with a map of special tokens",
            # The template for tools was ignored.
            "llama3 with named templates",
        ),
        now_served=(
            (
                "refused: llama3 with "
                "{rope_scaling: {rope_type: llama3, factor: 32, low_freq_factor: 1, high_freq_factor: 4}}"
            ),
        ),
    )
}


def of(release: str) -> Corrections:
    return BY_RELEASE.get(release, Corrections())
