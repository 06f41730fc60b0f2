"""Multi-head attention over packed sentences, by padding them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fairseq.ops.backend import AttentionPattern, RelativeBias
from fairseq.ops.transfer import to_device

# Not cuDNN, which torch prefers on recent GPUs: it builds a plan for each new shape, and shapes change at each step.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> Tensor:
    q, k, v = _pad_heads(queries, keys, pattern)
    # Padding follows the tokens, so the causal mask already excludes it.
    mask = None if pattern.causal else pattern.keys.token_mask[:, None, None, :]
    if pattern.scoring.bias is not None:
        mask = _compute_masked_bias(pattern, pattern.scoring.bias).to(q.dtype)
    with sdpa_kernel(_SDPA_BACKENDS):
        output = F.scaled_dot_product_attention(q, k, v, mask, pattern.dropout, mask is None, scale=pattern.scale)
    return pattern.queries.unpad(output.transpose(1, 2).flatten(2))


def _compute_masked_bias(pattern: AttentionPattern, bias: RelativeBias) -> Tensor:
    """Return [sentences, heads, max query length, max key length], with -inf at the keys that a query cannot see."""
    queries, keys, max_distance = pattern.queries, pattern.keys, len(bias.buckets) // 2
    query_positions = (keys.lengths - queries.lengths)[:, None] + np.arange(queries.max_length)
    distances = to_device(np.arange(keys.max_length) - query_positions[:, :, None], keys.device)
    is_hidden = distances > 0 if pattern.causal else ~keys.token_mask[:, None, :]
    values = F.embedding(bias.buckets[distances.clamp(-max_distance, max_distance) + max_distance], bias.weight)
    return values.masked_fill(is_hidden[..., None], -torch.inf).permute(0, 3, 1, 2).contiguous()


def compute_mean_weights(queries: Tensor, keys: Tensor, pattern: AttentionPattern) -> Tensor:
    """Return the attention weights, averaged over the heads: [sentences, max query length, max key length]."""
    q, k, _ = _pad_heads(queries.float(), keys.float(), pattern)
    scores = q @ k.transpose(2, 3) * pattern.scale
    return scores.masked_fill(~pattern.keys.token_mask[:, None, None, :], -torch.inf).softmax(-1).mean(1)


def _pad_heads(queries: Tensor, keys: Tensor | None, pattern: AttentionPattern) -> list[Tensor]:
    """Return the queries, keys and values, each [sentences, heads, max length, head_dim]."""
    projections = pattern.queries.pad(queries).split(pattern.width, -1)
    if keys is not None:
        projections = (projections[0], *pattern.keys.pad(keys).split(pattern.width, -1))
    return [projection.unflatten(-1, (pattern.heads, -1)).transpose(1, 2) for projection in projections]
