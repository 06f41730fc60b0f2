"""The input of `Translator` and `LineTranslator`, and parsing it from input lines."""

from collections.abc import Sequence
from typing import NamedTuple

from fairseq.config.commands import InteractiveConfig, TranslateConfig
from fairseq.config.inference import SearchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.config.markup import MarkupConfig
from fairseq.documents.glossary_files import read_glossary
from fairseq.errors import UserError
from fairseq.inference.engine import Engine
from fairseq.tasks.direction import Direction
from fairseq.text.glossary import Glossary

_MAX_LABEL_LENGTH = 100  # limits the text that an error message quotes


class TranslationRequest(NamedTuple):
    """One line of text to translate."""

    text: str
    direction: Direction | None  # with its adapters; None only for an empty line
    search: SearchConfig
    markup: MarkupConfig | None = None
    glossary: Glossary | None = None
    phrases: tuple[str, ...] = ()  # of --constraints, which only `LineTranslator.translate` applies
    orders_phrases: bool = False


def remove_carriage_returns(lines: Sequence[str]) -> list[str]:
    """In a file, only a newline ends a line. Any other carriage return is whitespace."""
    return [line.replace("\r", " ") for line in lines]


class RequestParser:
    """Creates requests in the direction of -s and -t or, with --mixed-directions, of each line's label."""

    def __init__(self, engine: Engine, config: InteractiveConfig, input_name: str) -> None:
        self._engine, self._domain, self._input_name = engine, config.domain.domain, input_name
        self._search, self._direction = engine.resolve_search(config.search), None
        self._markup, self._glossary_path = None, None
        self._constraints = config.input.constraints
        if isinstance(config, TranslateConfig):
            self._markup = config.markup if config.markup.tag_handling else None
            self._glossary_path = config.glossary.glossary
        self._glossaries: dict[LangPair, Glossary] = {}
        if not config.input.mixed_directions:
            self._direction = engine.select_direction(config.engine.model.languages, self._domain)
            self._get_glossary(self._direction)  # reports a faulty file before any input is read

    def parse_lines(self, lines: Sequence[str], first_index: int) -> list[TranslationRequest]:
        requests = self._create_requests(remove_carriage_returns(lines), first_index)
        return list(map(self._separate_phrases, requests)) if self._constraints else requests

    def _separate_phrases(self, request: TranslationRequest) -> TranslationRequest:
        text, *phrases = request.text.split("\t")
        return request._replace(text=text, phrases=tuple(phrases), orders_phrases=self._constraints == "ordered")

    def _create_requests(self, lines: Sequence[str], first_index: int) -> list[TranslationRequest]:
        if self._direction:
            glossary = self._get_glossary(self._direction)
            return [TranslationRequest(line, self._direction, self._search, self._markup, glossary) for line in lines]
        return [self._parse_labeled_line(line, number) for number, line in enumerate(lines, first_index + 1)]

    def _parse_labeled_line(self, line: str, line_number: int) -> TranslationRequest:
        if not line.strip():
            return TranslationRequest("", None, self._search)
        label, *text = line.split(maxsplit=1)
        try:
            direction = self._engine.get_direction(LangPair.parse(label[:_MAX_LABEL_LENGTH]), self._domain)
        except UserError as error:
            raise UserError(f"{self._input_name}, line {line_number}: {error}") from None
        return TranslationRequest("".join(text), direction, self._search, self._markup, self._get_glossary(direction))

    def _get_glossary(self, direction: Direction) -> Glossary | None:
        if self._glossary_path is None:
            return None
        if (pair := direction.lang_pair.pair) not in self._glossaries:
            self._glossaries[pair] = read_glossary(self._glossary_path, pair)
        return self._glossaries[pair]
