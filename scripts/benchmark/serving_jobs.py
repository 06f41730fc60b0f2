"""Like `scripts.benchmark.jobs`, for the serving parts: `python -m scripts.benchmark.serving_jobs NAME JSON`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from scripts.benchmark.jobs import Report


def write_adapter_variants(path: str, directory: str, count: int, noise: float) -> Report:
    """Write copies of the adapter file, with Gaussian noise of standard deviation `noise` on every matrix."""
    import torch

    from fairseq.checkpoints.adapter_file import AdapterFile

    file = AdapterFile.load(Path(path))
    torch.manual_seed(0)
    for index in range(count):
        tensors = {
            name: tensor + noise * torch.randn_like(tensor) if tensor.dim() == 2 else tensor
            for name, tensor in file.tensors.items()
        }
        replace(file, tensors=tensors).save(Path(directory, f"{index}.safetensors"))
    return {}


def translate_with_each_adapter(model: str, count: int, lines: list[str], options: dict[str, Any]) -> Report:
    """Translate `lines` with each variant in the `adapter_dir` of `options`, one variant at a time."""
    from fairseq.hub import TransformerModel

    loaded_model = TransformerModel.from_pretrained(model, **options)
    return {"translations": [loaded_model.translate(lines, adapter=str(index)) for index in range(count)]}


if __name__ == "__main__":
    job_name, settings = sys.argv[1:]
    print(json.dumps(globals()[job_name](**json.loads(settings))))
