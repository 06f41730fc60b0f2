"""Training flags that shrink the recipe's model and schedule to test size."""

# At this embedding dimension, a fresh installation does not have to compile an attention kernel.
TINY_RECIPE_FLAGS = """--encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 24 --decoder-embed-dim 24
    --encoder-ffn-embed-dim 24 --decoder-ffn-embed-dim 24 --max-tokens 500 --update-freq 1 --warmup-updates 9 --lr 0.01"""
