"""What the GPU benchmark runs in separate processes: `python -m scripts.benchmark.gpu.jobs NAME JSON`.

A job yields records, and each is printed at once as a line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmark import peer_published
from scripts.benchmark.gpu.corpus import read_lines

type Records = Iterator[dict[str, Any]]

_BEAM_SIZE = 5
# The fastest pass counts, so the first is a warm-up. In fairseq-adapters it also compiles kernels and captures graphs.
_OUR_PASS_COUNT, _PEER_PASS_COUNT = 3, 2


def describe_device() -> Records:
    import torch

    name = torch.cuda.get_device_name() if (has_gpu := torch.cuda.is_available()) else "a CPU"
    yield {"description": f"torch {torch.__version__} on {name}", "has_gpu": has_gpu}


def convert_parent(checkpoint: str, data: str, output_directory: str) -> Records:
    from scripts.benchmark.peer_ctranslate2 import convert_model

    convert_model(Path(checkpoint), Path(data), Path(output_directory), "float16")
    yield {}


def translate_with_api(model: str, has_gpu: bool, options: dict[str, Any], **workload: Any) -> Records:
    """`options` are keyword arguments of `from_pretrained`."""
    from fairseq.models.transformer import TransformerModel

    loaded = TransformerModel.from_pretrained(model, fp16=has_gpu, beam=_BEAM_SIZE, **options)
    yield from _time_passes(loaded.translate, _OUR_PASS_COUNT, **workload)


def translate_ctranslate2(
    model: str, has_gpu: bool, batch_sizes: list[int], length: int, nllb_directory: str | None = None, **workload: Any
) -> Records:
    """`length` is the maximum output length before </s>. With `nllb_directory` it is the minimum too."""
    import ctranslate2

    device, compute_type = ("cuda", "float16") if has_gpu else ("cpu", "float32")
    peer = ctranslate2.Translator(model, device, compute_type=compute_type)

    def translate_subwords(batch_size: int, lines: list[str]) -> list[str]:
        sources = [line.split() for line in lines]
        results = peer.translate_batch(
            sources, max_batch_size=batch_size, beam_size=_BEAM_SIZE, max_decoding_length=length + 1
        )
        return [f"{' '.join(result.hypotheses[0])} ".replace("@@ ", "").rstrip() for result in results]

    for batch_size in batch_sizes:
        translate = (
            peer_published.create_ctranslate2_translator(Path(nllb_directory), peer, batch_size, length)
            if nllb_directory
            else partial(translate_subwords, batch_size)
        )
        for record in _time_passes(translate, _PEER_PASS_COUNT, **workload):
            yield record | {"batch_size": batch_size}


def _time_passes(
    translate: Callable[[list[str]], list[str]],
    pass_count: int,
    source_path: str,
    reference_path: str | None = None,
    sample_size: int | None = None,
    one_at_a_time: bool = False,
) -> Records:
    """Time `translate` on all lines of `source_path`, or on `get_sample_size` evenly spaced ones without BLEU."""
    import sacrebleu

    sources = read_lines(Path(source_path))
    if sample_size:
        sources = sources[:: max(len(sources) // sample_size, 1)][:sample_size]
    scorer = None
    if reference_path and not sample_size:
        scorer = sacrebleu.BLEU(tokenize="none", force=True, references=[read_lines(Path(reference_path))])
    for _ in range(pass_count):
        start = time.perf_counter()
        translations = [translate([line])[0] for line in sources] if one_at_a_time else translate(sources)
        record = {"seconds_per_sentence": (time.perf_counter() - start) / len(sources)}
        yield record | ({"bleu": scorer.corpus_score(translations, None).score} if scorer else {})


if __name__ == "__main__":
    for job_record in globals()[sys.argv[1]](**json.loads(sys.argv[2])):
        print(json.dumps(job_record), flush=True)
