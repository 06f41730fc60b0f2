"""Write this directory's checkpoints for the installed omegaconf release. Pickled attributes differ by release."""

from dataclasses import dataclass
from pathlib import Path
from typing import Optional

import omegaconf
import torch
from omegaconf import OmegaConf


@dataclass
class Typed:
    name: str = "adam"
    steps: int = 3
    rate: float = 0.5
    enabled: bool = True
    limit: Optional[int] = None  # noqa: UP045  # omegaconf 2.0 cannot parse `int | None`


config = OmegaConf.create(
    {
        "model": {"width": 32, "decoder": {"width": "${model.width}"}, "path": "???", "absent": None},
        "optimization": {"lr": [0.25], "stages": [{"lr": "${optimization.lr}"}]},
        "typed": {},
    }
)
for key, node in OmegaConf.structured(Typed).__dict__["_content"].items():
    config.typed[key] = node
content = {"cfg": config, "model": {}, "betas": OmegaConf.create([0.9, 0.98])}
for file_format in ("zip", "legacy"):
    path = Path(__file__).with_name(f"{omegaconf.__version__}.{file_format}.pt")
    torch.save(content, path, _use_new_zipfile_serialization=file_format == "zip")
