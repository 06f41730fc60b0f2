"""Search over token ids: beam search, sampling, mask-predict and reference scoring."""
