"""Translating a stream of text, into plain lines or into upstream's S-, H-, D- and P- lines."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import batched
from typing import TextIO

from fairseq.config.commands import InteractiveConfig, TranslateConfig
from fairseq.config.inference import OutputConfig
from fairseq.errors import UserError
from fairseq.inference.engine import Engine
from fairseq.inference.input_windows import WINDOW_SIZE, is_regular_file, read_file_windows, read_pipe_windows
from fairseq.inference.line_translator import LineTranslator
from fairseq.inference.output_lines import format_hypothesis_lines
from fairseq.inference.translation_requests import RequestParser, TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.ops.device import configure_allocator
from fairseq.results import SentenceResult, TranslationResult
from fairseq.utils.files import open_text_output
from fairseq.utils.logs import silence_logging
from fairseq.utils.text_files import open_input


def translate_stream(
    config: TranslateConfig, lines: list[str] | None, stream: TextIO | None
) -> list[TranslationResult]:
    """Translate `lines`, or else --input, into --output or `stream`. Results are returned only without `stream`."""
    if lines is not None and config.document.select_format(""):
        raise UserError("input_format needs input, the document's file, and does not go with lines")
    if document_format := config.document.select_format(config.input.input):
        from fairseq.inference.document_translation import translate_document  # imports lxml and Babel

        document = translate_document(config, document_format, stream)
        return [] if stream else [document]
    results: list[TranslationResult] = []
    path, create_translator = config.output_file.output, partial(Translator, splitting_config=config.sentence_splitting)
    with open_text_output(path) if path else nullcontext(stream) as destination:
        for translator, requests in _read_requests(config, lines, create_translator):
            window_results = translator.translate(requests)
            if destination:
                destination.writelines(f"{result.text}\n" for result in window_results)
                destination.flush()
            if stream is None:
                results += window_results
    return results


def search_stream(config: InteractiveConfig, lines: list[str] | None, stream: TextIO | None) -> list[SentenceResult]:
    """Like `translate_stream`, but with each line's scored hypotheses."""
    results: list[SentenceResult] = []
    for translator, requests in _read_requests(config, lines, LineTranslator):
        start_time = time.perf_counter()
        sentences = translator.translate(requests)
        seconds = time.perf_counter() - start_time
        for sentence in sentences:
            renderer = translator.get_renderer(sentence.direction)
            renderer.render_best(sentence)  # records the warnings
            if stream is None:
                results.append(renderer.create_result(sentence))
                continue
            source_text = renderer.remove_bpe(sentence.direction.source_dictionary.decode(sentence.source))
            source_line = f"S-{sentence.index}\t{source_text}"
            time_line = f"W-{sentence.index}\t{seconds / len(sentences):.3f}\tseconds"
            print(source_line, time_line, *format_hypothesis_lines(renderer, sentence), sep="\n", file=stream)
        if stream:
            stream.flush()
    return results


def _read_requests[AnyTranslator: (LineTranslator, Translator)](
    config: InteractiveConfig,
    lines: list[str] | None,
    create_translator: Callable[[Engine, OutputConfig, str], AnyTranslator],
) -> Iterator[tuple[AnyTranslator, list[TranslationRequest]]]:
    """Load the model, and yield the translator with the requests of each window. Log its warnings at the end."""
    file, input_name = open_input(config.input.input) if lines is None else (None, "the input")
    configure_allocator()
    engine = Engine.load(config.engine)
    parser, window_size = RequestParser(engine, config, input_name), max(config.input.buffer_size, WINDOW_SIZE)
    windows: Iterable[Sequence[str]]
    if file is None:
        windows = batched(lines or (), window_size)
    elif is_regular_file(file):
        # A regular file can be read twice, so an invalid line is rejected before any search or output.
        start_offset, validator = file.tell(), create_translator(engine, config.output, input_name)
        _validate_lines(read_file_windows(file, input_name, window_size), parser, validator, engine.max_source_length)
        file.seek(start_offset)
        windows = read_file_windows(file, input_name, window_size)
    else:
        windows = read_pipe_windows(file, input_name, window_size)
    translator = create_translator(engine, config.output, input_name)
    for window in windows:
        yield translator, parser.parse_lines(window, translator.lines_read)
    translator.log_warnings()


def _validate_lines(
    windows: Iterable[Sequence[str]],
    parser: RequestParser,
    translator: LineTranslator | Translator,
    max_source_length: int,
) -> None:
    """Raise the errors that parsing and encoding the lines would raise."""
    # A line of at most this many bytes cannot exceed `max_source_length`, so it is not encoded twice.
    max_safe_bytes = max_source_length // 2 - 2
    with silence_logging():
        for window in windows:
            translator.encode(
                [
                    request if len(request.text.encode()) > max_safe_bytes else request._replace(text="")
                    for request in parser.parse_lines(window, translator.lines_read)
                ]
            )
