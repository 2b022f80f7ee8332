"""MPNet (Song et al., 2020): RoBERTa without token types, whose attention learns an offset for a distance."""

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.models.registry import register
from ipujax.models.text.bert import BERT_KEYS, ROBERTA_TOKENS, RobertaFamily, roberta_tensors
from ipujax.models.text.encoder import FIXED, BertConfig, EncoderBlock
from ipujax.models.text.spelling import ConfigSpelling
from ipujax.models.text.transformer import INIT

# `transformers` uses these three, whatever a configuration says.
_BUCKETS = 32
_FARTHEST = 128  # all greater distances share a bucket
_PAD_ID = 1


def _buckets(length: int) -> np.ndarray:
    """Return the bucket of each query's distance to each key, as in T5 (Raffel et al., 2020).

    Each direction has half of the buckets. Half of those hold one distance each, and the rest grow in width.
    """
    ahead = np.arange(length)[None] - np.arange(length)[:, None]
    distance, half, exact = abs(ahead), _BUCKETS // 2, _BUCKETS // 4
    far = exact + exact * np.log2(np.maximum(distance, exact) / exact) / np.log2(_FARTHEST / exact)
    bucket = np.where(distance < exact, distance, np.minimum(far, half - 1)).astype(np.int32)
    return np.where(ahead > 0, bucket + half, bucket)


class _MPNetFamily(RobertaFamily):
    def position_pad_id(self, config: BertConfig) -> int | None:
        return _PAD_ID

    def attention_offsets(self, block: EncoderBlock, length: int) -> jax.Array | None:
        c = block.config
        table = block.param("distances", INIT, (_BUCKETS, c.heads), c.param_dtype)
        # A product, since a lookup's gradient would add a row for every pair of tokens into only 32.
        return jnp.einsum(
            "qkn,nh->hqk", jax.nn.one_hot(_buckets(length), _BUCKETS, dtype=c.dtype), table.astype(c.dtype)
        )


register(
    _MPNetFamily(
        name="MPNet",
        model_type="mpnet",
        class_name="MPNet",
        presets={
            "mpnet-base": dict(vocab_size=30527, max_positions=514, layer_norm_epsilon=1e-5, pad_id=_PAD_ID)
        },
        config_spelling=ConfigSpelling(
            keys=BERT_KEYS,
            fixed=FIXED | {"relative_attention_num_buckets": _BUCKETS},
            defaults=ROBERTA_TOKENS | {"vocab_size": 30527},
        ),
        tensor_spelling=roberta_tensors(
            "mpnet",
            (r"^(bert/)?distances", "mpnet/encoder/relative_attention_bias/weight"),
            (r"attention/(q|k|v|o)\w+", r"attention/attn/\1"),
            (r"attention_norm", "attention/LayerNorm"),
        ),
    )
)
