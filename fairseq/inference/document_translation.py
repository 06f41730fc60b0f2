"""fairseq-translate on a document: collecting its units, translating them in windows, and writing it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TextIO

from fairseq.config.commands import TranslateConfig
from fairseq.config.lang_pair import LangPair
from fairseq.documents.html_document import rewrite_html
from fairseq.documents.po_document import rewrite_po
from fairseq.documents.rewriting import Document, Translate, Unit
from fairseq.documents.srt_document import rewrite_srt
from fairseq.documents.xliff_document import rewrite_xliff
from fairseq.errors import UserError, format_list
from fairseq.inference.engine import Engine
from fairseq.inference.input_windows import WINDOW_SIZE
from fairseq.inference.translation_requests import RequestParser, TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.ops.device import configure_allocator
from fairseq.results import TranslationResult
from fairseq.utils.files import open_text_output
from fairseq.utils.logs import silence_logging

logger = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 256 << 20
_TEXT_REMEDY = "--input-format text translates a file line by line"


def translate_document(config: TranslateConfig, document_format: str, stream: TextIO | None) -> TranslationResult:
    """Translate --input into --output or `stream`. The result has the whole document."""
    path, output_path = Path(config.input.input), config.output_file.output
    _require_document(path, config)
    rewriters: Mapping[str, Callable[[Path, LangPair, Translate], Document]] = {
        "html": partial(rewrite_html, ignored_names=config.markup.ignore_tags),
        "xliff": rewrite_xliff,
        "po": rewrite_po,
        "srt": rewrite_srt,
    }
    with open_text_output(output_path) if output_path else nullcontext(stream) as destination:
        configure_allocator()
        engine = Engine.load(config.engine)
        (template,) = RequestParser(engine, config, str(path)).parse_lines([""], 0)
        assert template.direction is not None
        # A regional code of -t is more specific than the model's, and selects among a document's languages.
        languages, model_pair = config.engine.model.languages, template.direction.lang_pair
        pair = LangPair(languages.source_lang or model_pair.source, languages.target_lang or model_pair.target)
        line_numbers = _collect_units(partial(rewriters[document_format], path, pair))
        results = _translate_units(engine, config, template, line_numbers)
        # A skipped unit has a warning, and no text or its source.
        texts = {
            unit: result.text for unit, result in results.items() if result.text != unit.text or not result.warnings
        }
        document = rewriters[document_format](path, pair, lambda unit, _: texts.get(unit) or None)
        if destination:
            _write_document(document, destination)
    if results:
        logger.info(f"translated {sum(map(bool, texts.values())):,} distinct segments of {path}")
    else:
        logger.warning(f"{path} has no untranslated text, so the output equals the input")
    return TranslationResult(document.text, _report_warnings(path, results, line_numbers))


def _require_document(path: Path, config: TranslateConfig) -> None:
    if config.input.mixed_directions:
        raise UserError(f"--mixed-directions does not go with a document; {_TEXT_REMEDY}")
    if config.input.input == "-" or (path.exists() and not path.is_file()):
        raise UserError("a document must be a regular file, which --input names")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for a document; split it")


def _write_document(document: Document, destination: TextIO) -> None:
    """Write the document in its own encoding, which it may declare, unless `destination` takes only text."""
    if hasattr(destination, "buffer"):
        destination.flush()
        destination.buffer.write(document.text.encode(document.encoding, "xmlcharrefreplace"))
    else:
        destination.write(document.text)
    destination.flush()


def _collect_units(rewrite: Callable[[Translate], Document]) -> dict[Unit, int]:
    """Return the line number of each distinct unit's first occurrence."""
    line_numbers: dict[Unit, int] = {}

    def record_unit(unit: Unit, line_number: int) -> str:
        line_numbers.setdefault(unit, line_number)
        return unit.text

    rewrite(record_unit)
    return line_numbers


def _translate_units(
    engine: Engine, config: TranslateConfig, template: TranslationRequest, line_numbers: Mapping[Unit, int]
) -> dict[Unit, TranslationResult]:
    name = f"the segments of {config.input.input}"
    create_translator = partial(Translator, engine, config.output, name, config.sentence_splitting)
    markups = {syntax: replace(config.markup, tag_handling=syntax) for syntax in ("xml", "html")}
    requests = [template._replace(text=unit.text, markup=markups.get(unit.syntax or "")) for unit in line_numbers]
    # Long units are encoded first, so that an error precedes any search and has the document's line number.
    validator = create_translator()
    for request, line_number in zip(requests, line_numbers.values(), strict=True):
        if len(request.text.encode()) > engine.max_source_length // 2 - 2:
            try:
                with silence_logging():
                    validator.encode([request])
            except UserError as error:
                cause = str(error).removeprefix(f"{name}, line {validator.lines_read}: ")
                raise UserError(f"{config.input.input}, line {line_number}: {cause}") from None
    translator = create_translator()
    windows = batched(requests, max(config.input.buffer_size, WINDOW_SIZE))
    return dict(
        zip(line_numbers, (result for window in windows for result in translator.translate(window)), strict=True)
    )


def _report_warnings(
    path: Path, results: Mapping[Unit, TranslationResult], line_numbers: Mapping[Unit, int]
) -> tuple[str, ...]:
    lines_by_warning = defaultdict(list)
    for unit, result in results.items():
        for warning in result.warnings:
            lines_by_warning[warning].append(line_numbers[unit])
    messages = tuple(
        f"{path}, line {format_list([*lines[:10], *['...'] * (len(lines) > 10)])}: {warning}"
        for warning, lines in lines_by_warning.items()
    )
    for message in messages:
        logger.warning(message)
    return messages
