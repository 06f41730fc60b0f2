"""Flags and helpers that the AB-Net tests share. `berts` is always the directory from the fixture of that name."""

import numpy as np
from helpers import run_command

from fairseq.data.data_bin import DataBin
from fairseq.data.routed_pair import RoutedPair
from fairseq.models.transformer import TransformerModel

PAIR = RoutedPair.from_languages("de", "en")
ABNET_FLAGS = (
    "--arch transformer_nat_ymask_bert_two_adapter_deep_small --adapter-dimension 16 --decoder-ffn-embed-dim 64"
)
TRAINING_FLAGS = """--cpu --fp32 --lr 0.01 --lr-scheduler inverse_sqrt --warmup-updates 20 --max-tokens 400
    --log-format json --no-epoch-checkpoints"""
LAST_CHECKPOINT = "checkpoint_last.pt"


def get_bert_flags(berts):
    return f"--bert-model-name {berts}/de --decoder-bert-model-name {berts}/en"


def train_with_berts(berts, *flags):
    return run_command("train", berts / "bin", TRAINING_FLAGS, get_bert_flags(berts), *flags)


def load_network(checkpoint):
    return TransformerModel.from_pretrained(checkpoint, cpu=True)._engine.models[0]


def load_validation_ids(berts, language):
    data_bin = DataBin.open(berts / "bin")
    dataset = data_bin.open_sentences(berts / f"bin/valid.de-en.{language}", data_bin.load_dictionary(language))
    return dataset.take(np.arange(len(dataset)))


def compute_logits(model, decoder_states):
    return model.decoder.output_projection(model.decoder.apply_head(decoder_states))
