"""Rewrite a checkpoint with pickled meter and OmegaConf objects, as earlier upstream releases saved it.

Run this with upstream's interpreter: pickle_objects.py CHECKPOINT OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import torch
from fairseq.logging import meters
from omegaconf import OmegaConf


def create_meters():
    average, rate, stopwatch = meters.AverageMeter(), meters.TimeMeter(), meters.StopwatchMeter()
    average.update(torch.tensor(2.5), 4)
    rate.update(7)
    stopwatch.start()
    stopwatch.stop()
    return {"train_loss": average, "wps": rate, "train_wall": stopwatch}


def save_in_both_formats(checkpoint, name):
    for suffix, is_zip in (("zip", True), ("legacy", False)):
        torch.save(checkpoint, Path(sys.argv[2]) / f"{name}.{suffix}.pt", _use_new_zipfile_serialization=is_zip)


checkpoint = torch.load(sys.argv[1], weights_only=False)
config = checkpoint["cfg"]

# With argparse, the model's section is a namespace inside the config. With Hydra, it is a config too.
save_in_both_formats(checkpoint | {"cfg": OmegaConf.create(config, flags={"allow_objects": True})}, "config-namespace")
model_config = vars(config["model"]) | {"decoder_embed_dim": "${model.encoder_embed_dim}"}
nested_config = OmegaConf.create(config | {"model": model_config}, flags={"allow_objects": True})
save_in_both_formats(checkpoint | {"cfg": nested_config}, "config-nested")

checkpoint["extra_state"]["train_meters"] = create_meters()
del checkpoint["cfg"]
checkpoint["args"] = config["model"]
save_in_both_formats(checkpoint, "logging-meters")
# Upstream keeps the module's earlier name as an alias, under which pickle finds the same classes.
for meter in checkpoint["extra_state"]["train_meters"].values():
    type(meter).__module__ = "fairseq.meters"
save_in_both_formats(checkpoint, "meters")
