"""Learning one SentencePiece model for several languages."""

import io
import logging
import random
import re
import textwrap
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

from fairseq.distributed.pool import call_in_subprocess
from fairseq.errors import UserError
from fairseq.text.dictionary import BOS, EOS, PAD, SPECIAL_SYMBOLS, UNK, Dictionary
from fairseq.text.pipeline import TextPipeline
from fairseq.text.subword_tokenizers import BpeTokenizer, SentencePieceTokenizer
from fairseq.utils.text_files import read_lines

logger = logging.getLogger(__name__)

# A language's share of the sample follows the fifth root of its size: nearly equal shares, yet a language with a
# hundred lines cannot fill the vocabulary with entire sentences.
_TEMPERATURE = 5
# The sample bounds memory. It grows with the vocabulary, whose rarest subwords need more text, but not with the corpus.
_SAMPLE_BYTES_PER_SUBWORD = 2500
_MAX_SENTENCE_BYTES = 4192  # the default of SentencePiece's max_sentence_length


def learn_sentencepiece(files: Mapping[str, list[Path]], pipeline: TextPipeline, vocabulary_size: int) -> bytes:
    """`files` maps each language to its training files. `pipeline` has the steps that precede the subword model."""
    byte_counts = {language: sum(path.stat().st_size for path in paths) for language, paths in files.items()}
    weights = {
        language: (byte_count / max(byte_counts.values())) ** (1 / _TEMPERATURE)
        for language, byte_count in byte_counts.items()
    }
    max_sample_bytes = min(
        max(byte_counts.values()), _SAMPLE_BYTES_PER_SUBWORD * vocabulary_size / sum(weights.values())
    )
    sample = (
        line
        for language, paths in files.items()
        for line in _sample_lines(
            paths, language, pipeline, max_sample_bytes * weights[language] / byte_counts[language]
        )
    )
    logger.info(f"learning {vocabulary_size} subwords with SentencePiece for {', '.join(files)}")
    return call_in_subprocess(partial(_train_sentencepiece, sample, vocabulary_size))


def _train_sentencepiece(sample: Iterator[str], vocabulary_size: int) -> bytes:
    import sentencepiece

    # The sample is read first, because SentencePiece would replace a read error with its own.
    sentences = deque(segment for line in sample for segment in _split_long_line(line) if segment)
    if not sentences:
        raise UserError("the training files contain no text to learn subwords from: their lines are blank")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(sentences.popleft() for _ in range(len(sentences))),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocabulary_size,
            hard_vocab_limit=False,  # a small corpus yields fewer
            byte_fallback=True,
            character_coverage=0.9998,
            normalization_rule_name="identity",  # the default rule turns Persian's joiners into spaces
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
            num_threads=1,  # the model records this number, and equal text should give equal bytes
            minloglevel=2,
        )
    except RuntimeError as error:
        if match := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"--vocab-size {vocabulary_size} is too small: the characters alone need {match[1]}"
            ) from None
        raise UserError(f"SentencePiece cannot learn from the training files: {error}") from None
    return model.getvalue()


def _split_long_line(line: str) -> list[str]:
    """Split at spaces where possible, into segments that SentencePiece does not skip."""
    return [line] if len(line.encode()) <= _MAX_SENTENCE_BYTES else textwrap.wrap(line, _MAX_SENTENCE_BYTES // 4)


def learn_language_vocabulary(
    pipeline: TextPipeline, language: str, paths: list[Path], vocabulary_size: int
) -> tuple[bytes, Dictionary]:
    """Return a per-language subword model that is compatible with `pipeline`, and its dictionary."""
    if isinstance(pipeline.subword_tokenizer, BpeTokenizer):
        return _learn_bpe_vocabulary(pipeline, language, paths, vocabulary_size)
    model = learn_sentencepiece({language: paths}, pipeline, vocabulary_size)
    return model, Dictionary(SPECIAL_SYMBOLS).with_symbols(SentencePieceTokenizer(model).list_subwords())


def _learn_bpe_vocabulary(
    pipeline: TextPipeline, language: str, paths: list[Path], vocabulary_size: int
) -> tuple[bytes, Dictionary]:
    from subword_nmt.learn_bpe import learn_bpe

    sampling_rate = min(1, _SAMPLE_BYTES_PER_SUBWORD * vocabulary_size / sum(path.stat().st_size for path in paths))
    sample, codes = list(_sample_lines(paths, language, pipeline, sampling_rate)), io.StringIO()
    with redirect_stderr(io.StringIO()):  # learn_bpe prints a progress bar
        learn_bpe(sample, codes, vocabulary_size, total_symbols=True)
    model = codes.getvalue().encode()
    subword_lines = BpeTokenizer(model, pipeline.bpe_separator).encode(sample, language)
    return model, Dictionary.from_counts(Counter(" ".join(subword_lines).split()), 0, 0)


def _sample_lines(paths: list[Path], language: str, pipeline: TextPipeline, sampling_rate: float) -> Iterator[str]:
    """Yield each line `sampling_rate` times on average."""
    draw_uniform = random.Random(0).random
    for path in paths:
        for line in read_lines(path):
            if repeat_count := int(sampling_rate + draw_uniform()):
                yield from pipeline.tokenize_words([line], language) * repeat_count
