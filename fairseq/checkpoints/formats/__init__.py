"""Readers for the file formats of other programs. This package imports nothing from the rest of `checkpoints`.

Models. Each family has one table of tensor names, `TENSOR_NAMES` in its `*_names` module.

    upstream fairseq        upstream_objects (pickled configs and meters), upstream_names (tensor names before 0.10)
    transformers, seq2seq   transformers_config (config.json), transformers_generation (generation_config.json),
                            transformers_weights, transformers_names
    transformers, BERT      bert (config.json and weights), bert_names
    peft, LoRA              peft_files (adapter_config.json and weights), with the names of transformers_names

Containers, which the families share.

    torch.save              torch_files (entry point), torch_legacy_files (before torch 1.6), checksums (zip CRC-32)
    safetensors and shards  tensor_files
"""
