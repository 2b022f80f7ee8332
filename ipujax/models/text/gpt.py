"""GPT-2 (Radford et al., 2019) and GPT-J (Wang and Komatsuzaki, 2021).

The sizes of the presets are those of each model's published `config.json`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ipujax.models.registry import register
from ipujax.models.text.decoder_family import FIXED, DecoderFamily
from ipujax.models.text.spelling import PROJECTIONS, ConfigSpelling, TensorSpelling

_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "n_layer",
    "hidden": "n_embd",
    "heads": "n_head",
    "intermediate": "n_inner",
    "max_positions": "n_positions",
    "activation": "activation_function",
    "hidden_dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
    "embedding_dropout": "embd_pdrop",
    "layer_norm_epsilon": "layer_norm_epsilon",
    "tied": "tie_word_embeddings",
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_TOKENS = {"bos_token_id": 50256, "eos_token_id": 50256}
_NAMES = [
    (r"embeddings/word", "wte/weight"),
    (r"embeddings/position", "wpe/weight"),
    (r"layer_(\d+)", r"h/\1"),
    (r"attention_norm", "ln_1"),
    (r"feed_forward_norm", "ln_2"),
    (r"final_norm", "ln_f"),
    (r"^head", "lm_head"),
]
_TIED = {"transformer.wte.weight": "lm_head.weight"}
_NO_DROPOUT = dict(hidden_dropout=0.0, attention_dropout=0.0)
_TINY = dict(layers=2, hidden=128, heads=2, intermediate=512) | _NO_DROPOUT


class _GptFamily(DecoderFamily):
    def config_fields(self, path: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        fields = super().config_fields(path, settings)
        if isinstance(fields["hidden"], int):
            fields.setdefault("intermediate", 4 * fields["hidden"])
        return fields


class _Gpt2Family(_GptFamily):
    def head_settings(self, params: Any, classes: Sequence[str]) -> dict[str, Any]:
        return {"architectures": ["GPT2LMHeadModel"]}


register(
    _Gpt2Family(
        name="GPT-2",
        model_type="gpt2",
        class_name="GPT2",
        presets={
            "decoder": _TINY,
            "gpt2-tiny": _TINY,
            "gpt2": dict(layers=12, hidden=768, heads=12, intermediate=3072),
            "gpt2-medium": dict(layers=24, hidden=1024, heads=16, intermediate=4096),
            "gpt2-large": dict(layers=36, hidden=1280, heads=20, intermediate=5120),
            "gpt2-xl": dict(layers=48, hidden=1600, heads=25, intermediate=6400),
        },
        biased=(*PROJECTIONS, "output"),
        is_rotary=False,
        config_spelling=ConfigSpelling(
            keys=_KEYS,
            fixed=FIXED
            | dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
            | dict(add_cross_attention=False, sliding_window=None),
            defaults=_TOKENS | dict(resid_pdrop=0.1, embd_pdrop=0.1),
            aliases=_ALIASES,
        ),
        tensor_spelling=TensorSpelling(
            prefix="transformer",
            renames=[
                *_NAMES,
                (r"attention/output", "attn/c_proj"),
                (r"attention/\w+", "attn/c_attn"),
                (r"expand", "mlp/c_fc"),
                (r"contract", "mlp/c_proj"),
            ],
            tied=_TIED,
            joined=[PROJECTIONS],
            has_flax_matrices=True,
        ),
    )
)
register(
    _GptFamily(
        name="GPT-J",
        model_type="gptj",
        class_name="GPTJ",
        presets={
            "gptj-6b": dict(layers=28, hidden=4096, heads=16, intermediate=16384, vocab_size=50400)
            | dict(max_positions=2048, rotary_width=64, tied=False, **_NO_DROPOUT)
        },
        biased=("head",),
        is_interleaved=True,
        is_parallel=True,
        config_spelling=ConfigSpelling(
            keys=_KEYS | {"rotary_width": "rotary_dim"},
            fixed=FIXED | dict(tie_word_embeddings=False, rope_scaling=None, sliding_window=None),
            defaults=_TOKENS
            | dict(vocab_size=50400, n_layer=28, n_head=16, n_positions=2048, rotary_dim=64)
            | dict(tie_word_embeddings=False, resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0),
            aliases=_ALIASES,
        ),
        tensor_spelling=TensorSpelling(
            prefix="transformer",
            renames=[
                *_NAMES,
                (r"attention/output", "attn/out_proj"),
                (r"attention/(q|k|v)\w+", r"attn/\1_proj"),
                (r"expand", "mlp/fc_in"),
                (r"contract", "mlp/fc_out"),
            ],
            tied=_TIED,
        ),
    )
)
