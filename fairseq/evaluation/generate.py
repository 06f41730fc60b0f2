"""Translating a split of a data-bin and scoring it, for fairseq-generate."""

import logging
import time
from collections.abc import Sequence
from typing import TextIO

from fairseq.config.commands import GenerateConfig
from fairseq.errors import format_list
from fairseq.evaluation.metrics import NormalizationCheck, Scorer
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.engine import Engine
from fairseq.inference.output_lines import format_hypothesis_lines
from fairseq.inference.renderer import Renderer
from fairseq.inference.split_translator import SplitTranslator
from fairseq.ops.device import configure_allocator
from fairseq.results import GenerateResult, SentenceResult
from fairseq.tasks.splits import open_split
from fairseq.utils.files import open_text_output
from fairseq.utils.logs import log_to_stream
from fairseq.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)


def generate_subset(config: GenerateConfig, stream: TextIO | None) -> GenerateResult:
    """Write upstream's lines to --results-path, or else to `stream`. Sentences are kept only without `stream`."""
    subset = config.subset
    if subset.results_path is None:
        return _translate_and_score(config, stream, keeps_sentences=stream is None)
    # Shards run concurrently, and must not overwrite one another.
    shard_suffix = f".{subset.shard_id}" if subset.num_shards > 1 else ""
    with (
        open_text_output(subset.results_path / f"generate-{subset.gen_subset}{shard_suffix}.txt") as file,
        log_to_stream(file),
    ):
        return _translate_and_score(config, file, keeps_sentences=stream is None)


def _translate_and_score(config: GenerateConfig, stream: TextIO | None, keeps_sentences: bool) -> GenerateResult:
    configure_allocator()
    engine, subset_name = Engine.load(config.engine), config.subset.gen_subset
    direction = engine.select_direction(config.engine.model.languages, config.domain.domain)
    search, renderer = engine.resolve_search(config.search), Renderer(direction, config.output)
    files = open_split(engine.data_bin, subset_name, direction, combine=engine.task.is_round_robin)
    if len(files) > 1:
        logger.warning(f"{subset_name} is the concatenation of {format_list(file.source.path.name for file in files)}")
    split = SplitTranslator(engine, files, config.subset, renderer)
    scorer, normalization = Scorer(config.scoring, direction.lang_pair.target, direction.pipeline), NormalizationCheck()
    sentences: list[SentenceResult] = []
    token_count, start_time = 0, time.perf_counter()
    with create_progress_bar(
        config.logging.shows_progress_bar, str(direction.lang_pair), len(split), " sentences"
    ) as progress_bar:
        for window in split.translate_windows(search, progress_bar.update):
            texts = [renderer.render_best(item) for item in window]
            if references := [item.reference for item in window if item.reference is not None]:
                scorer.add(texts, references)
                normalization.add("the translations", texts)
                normalization.add(f"the references of {subset_name}", references)
            token_count += sum(len(item.hypotheses[0].tokens) for item in window)
            progress_bar.clear()
            if keeps_sentences:
                sentences += map(renderer.create_result, window)
            if stream and not config.subset.quiet:
                _write_sentences(window, renderer, stream)
    seconds = time.perf_counter() - start_time
    logger.info(
        f"Translated {len(split):,} sentences ({token_count:,} tokens) in {seconds:.1f}s "
        f"({len(split) / seconds:.2f} sentences/s, {token_count / seconds:.2f} tokens/s); their scores are in bits"
    )
    renderer.log_warnings("id", first=0)
    normalization.warn_if_mixed()
    if scorer.is_empty:
        return GenerateResult(sentences, None)
    score = scorer.create_result()
    if renderer.leftover_style:
        unit = "subwords"
    elif direction.pipeline:
        unit = "detokenized text"
    else:
        unit = "the data's tokens"
    reference_origin = "references rebuilt from ids" if split.has_rebuilt_references else "the original references"
    logger.info(f"scored on {unit}, against {reference_origin}: {score.signature}")
    if stream:
        print(f"Generate {subset_name} with beam={search.beam}: {score.summary}", file=stream)
    return GenerateResult(sentences, score)


def _write_sentences(items: Sequence[EncodedSentence], renderer: Renderer, stream: TextIO) -> None:
    for item in items:
        lines = [f"S-{item.index}\t{item.source_text}"]
        if item.reference is not None:
            lines.append(f"T-{item.index}\t{item.reference}")
        print(*lines, *format_hypothesis_lines(renderer, item), sep="\n", file=stream)
