"""Functions that the benchmark runs in separate processes: `python -m scripts.benchmark.jobs NAME JSON`.

A job prints its report as the last line. It imports only the library under test, so that peak memory is per library.
"""

import json
import shlex
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from scripts.benchmark import peer_published

type Report = dict[str, Any]
type TranslateFunction = Callable[[list[str]], list[str]]


def describe_machine() -> Report:
    import torch

    from fairseq.ops.cpu.kernels.simd import FEATURES
    from fairseq.ops.device import has_native_bf16

    core_count = torch.get_num_threads()
    features = {
        "native bfloat16": has_native_bf16(torch.device("cpu")),
        "VNNI": bool(FEATURES & {"avx512vnni", "avxvnni"}),
    }
    labels = [f"with {name}" if is_supported else f"WITHOUT {name}" for name, is_supported in features.items()]
    description = f"torch {torch.__version__} on {core_count} CPU cores, {' and '.join(labels)}"
    if not all(features.values()):
        description += ", so the target for training is 65% of the time in matrix multiplications"
    return {"description": f"{description}.", "core_count": core_count}


class CallTimer:
    """Records the start time and duration of every call to the functions that it wraps."""

    def __init__(self) -> None:
        self.calls: list[tuple[float, float]] = []

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call_timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.calls.append((start, time.perf_counter() - start))
            return result

        return call_timed

    def sum_seconds_since(self, timestamp: float) -> float:
        return sum(seconds for start, seconds in self.calls if start >= timestamp)


def measure_matmul_fraction(flags: str) -> Report:
    """Run fairseq-train, and report the fraction of update time in matmuls over the second half of the updates."""
    from fairseq.cli.main import run_program
    from fairseq.ops.cpu.matmul import PackedMatrix
    from fairseq.ops.reference.matmul import PlainMatrix
    from fairseq.training.trainer import Trainer

    # No log record has the matmul time, so the methods are wrapped.
    matmul_timer, update_timer = CallTimer(), CallTimer()
    PackedMatrix.matmul = matmul_timer.wrap(PackedMatrix.matmul)  # type: ignore[method-assign]
    PackedMatrix.accumulate_gradients = matmul_timer.wrap(PackedMatrix.accumulate_gradients)  # type: ignore[method-assign]
    PlainMatrix.matmul = matmul_timer.wrap(PlainMatrix.matmul)  # type: ignore[method-assign]
    PlainMatrix.accumulate_gradients = matmul_timer.wrap(PlainMatrix.accumulate_gradients)  # type: ignore[method-assign]
    Trainer.update = update_timer.wrap(Trainer.update)  # type: ignore[method-assign]
    if status := run_program("train", shlex.split(flags)):
        sys.exit(status)
    start, _ = update_timer.calls[len(update_timer.calls) // 2]
    return {"fraction": matmul_timer.sum_seconds_since(start) / update_timer.sum_seconds_since(start)}


def train_transformers(flags: str, updates: int) -> Report:
    from scripts.benchmark import peer_transformers

    peer_transformers.train_model(shlex.split(flags), updates)
    return {}


def train_plain_abnet(flags: str, updates: int) -> Report:
    from scripts.benchmark import peer_abnet

    peer_abnet.train_model(shlex.split(flags), updates)
    return {}


def read_source_bert_name(model: str) -> Report:
    from fairseq.checkpoints.checkpoint import Checkpoint

    return {"name": Checkpoint.load(Path(model)).metadata["berts"]["encoder"]["name"]}


def pad_embeddings(model: str, vocabulary_size: int, output_path: str) -> Report:
    """Write a checkpoint in upstream's format, which reads its dictionaries from the data-bin."""
    import torch

    from fairseq.checkpoints.checkpoint import METADATA_KEY, Checkpoint

    content = Checkpoint.load(Path(model)).content
    for name, tensor in content["model"].items():
        if name.endswith(("embed_tokens.weight", "output_projection.weight")):
            content["model"][name] = torch.nn.functional.pad(tensor, (0, 0, 0, vocabulary_size - len(tensor)))
    excluded_keys = (METADATA_KEY, "last_optimizer_state")
    torch.save({key: value for key, value in content.items() if key not in excluded_keys}, output_path)
    return {}


def convert_to_ctranslate2(model: str, data: str, output_directory: str) -> Report:
    from scripts.benchmark.peer_ctranslate2 import convert_with_shortlist

    convert_with_shortlist(Path(model), Path(data), Path(output_directory))
    return {}


def translate_with_api(
    model: str,
    data: str = "data-bin",
    options: dict[str, Any] | None = None,
    length: int | None = None,
    pairs: list[str] | None = None,
    **workload: Any,
) -> Report:
    """`options` are keyword arguments of `from_pretrained`. The lines are assigned to `pairs` round-robin."""
    from fairseq.models.transformer import TransformerModel

    options = {"source_lang": "de", "target_lang": "en"} | (options or {})
    loaded_model = TransformerModel.from_pretrained(model, data_name_or_path=data, **options)

    def translate_lines(lines: list[str]) -> list[str]:
        languages: dict[str, Any] = {}
        if pairs:
            directions = [pair.split("-") for pair in islice(cycle(pairs), len(lines))]
            languages["source_lang"], languages["target_lang"] = zip(*directions, strict=True)
        return loaded_model.translate(lines, min_len=length, max_len_b=length, **languages)

    return _time_translation(translate_lines, length, **workload)


def translate_with_ctranslate2(
    model: str,
    worker_count: int,
    thread_count: int = 1,
    batch_size: int = 1,
    use_shortlist: bool = False,
    length: int | None = None,
    **workload: Any,
) -> Report:
    translator = load_ctranslate2(model, worker_count, thread_count)
    return _time_translation(
        create_recipe_translator(translator, batch_size, use_shortlist, length), length, **workload
    )


def create_recipe_translator(
    translator: Any, batch_size: int, use_shortlist: bool = False, length: int | None = None
) -> TranslateFunction:
    """`translator` is a ctranslate2.Translator of the converted parent."""
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(model_file="data-bin/sentencepiece.model")
    limits = {"min_decoding_length": length or 1, "max_decoding_length": length + 1 if length else 200}

    def translate_lines(lines: list[str]) -> list[str]:
        sources = tokenizer.encode(lines, out_type=str)
        results = translator.translate_batch(
            sources, max_batch_size=batch_size, beam_size=5, use_vmap=use_shortlist, **limits
        )
        return [tokenizer.decode(result.hypotheses[0]) for result in results]

    return translate_lines


def translate_with_transformers(model: str, batch_size: int, **workload: Any) -> Report:
    from scripts.benchmark import peer_transformers

    return _time_translation(peer_transformers.create_translator(Path(model), batch_size), None, **workload)


def translate_with_plain_abnet(model: str, batch_size: int, **workload: Any) -> Report:
    from scripts.benchmark import peer_abnet

    return _time_translation(peer_abnet.create_translator(Path(model), batch_size), None, **workload)


def write_nllb_model(model: str, text_paths: list[str], **config_overrides: int) -> Report:
    peer_published.write_model(Path(model), text_paths, config_overrides)
    return {}


def convert_pretrained_model(model: str, output_directory: str, quantization: str = "int8") -> Report:
    peer_published.convert_model(Path(model), Path(output_directory), quantization)
    return {}


def write_batches(flags: str, updates: int, path: str, skipped_updates: int = 0) -> Report:
    peer_published.write_batches(shlex.split(flags), skipped_updates, updates, Path(path))
    return {}


def train_peft(model: str, batches: str, rank: int, log_interval: int = 1) -> Report:
    peer_published.train_lora(Path(model), Path(batches), rank, log_interval)
    return {}


def translate_nllb_with_transformers(
    model: str, precision: str, batch_size: int, length: int, **workload: Any
) -> Report:
    translate = peer_published.create_transformers_translator(Path(model), precision, batch_size, length)
    return _time_translation(translate, length, **workload)


def translate_nllb_with_ctranslate2(
    model: str, converted_model: str, worker_count: int, batch_size: int, length: int, **workload: Any
) -> Report:
    translator = load_ctranslate2(converted_model, worker_count, thread_count=1)
    translate = peer_published.create_ctranslate2_translator(Path(model), translator, batch_size, length)
    return _time_translation(translate, length, **workload)


def translate_t5_with_ctranslate2(
    model: str, converted_model: str, worker_count: int, batch_size: int, beam: int, **workload: Any
) -> Report:
    translator = load_ctranslate2(converted_model, worker_count, thread_count=1)
    return _time_translation(peer_published.create_t5_translator(model, translator, batch_size, beam), None, **workload)


def load_ctranslate2(model: str, worker_count: int, thread_count: int) -> Any:
    sys.modules["torch"] = None  # type: ignore[assignment]  # ctranslate2 would import torch for its converters
    import ctranslate2

    return ctranslate2.Translator(model, compute_type="int8", inter_threads=worker_count, intra_threads=thread_count)


def _time_translation(
    translate: TranslateFunction,
    length: int | None,
    source_path: str,
    reference_path: str,
    line_count: int | None,
    copy_count: int = 1,
    one_at_a_time: bool = False,
    lowercase: bool = False,
    warmup_line_count: int = 20,
    repeat_count: int = 1,
) -> Report:
    """Report latency if `one_at_a_time`, and otherwise throughput. BLEU is omitted if the output `length` is fixed."""
    import sacrebleu

    sources = Path(source_path).read_text(encoding="utf-8").splitlines()[:line_count]
    references = Path(reference_path).read_text(encoding="utf-8").splitlines()[:line_count]
    translate(sources[:warmup_line_count])
    start = time.perf_counter()
    for _ in range(repeat_count):
        translations = [translate([line])[0] for line in sources] if one_at_a_time else translate(sources * copy_count)
    seconds_per_sentence = (time.perf_counter() - start) / len(translations) / repeat_count
    if one_at_a_time:
        return {"value": seconds_per_sentence * 1000, "unit": "ms", "note": ""}
    bleu = sacrebleu.corpus_bleu(translations[: len(references)], [references], lowercase=lowercase)
    note = "" if length else f"BLEU {bleu.score:.2f}"
    return {"value": 1 / seconds_per_sentence, "unit": "sentences/s", "note": note}


if __name__ == "__main__":
    job_name, settings = sys.argv[1:]
    print(json.dumps(globals()[job_name](**json.loads(settings))))
