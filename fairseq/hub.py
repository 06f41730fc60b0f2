"""The Python API: load a model once, and translate or score text in any of its directions."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import count
from pathlib import Path
from typing import Any, Self, TypedDict, overload

import numpy as np
import torch
from torch import Tensor

from fairseq.config.adapter_store import AdapterStoreConfig
from fairseq.config.commands import EngineConfig
from fairseq.config.inference import OutputConfig
from fairseq.config.lang_pair import LangPair
from fairseq.data.corpus import check_length_limit
from fairseq.documents.glossary_files import read_glossary
from fairseq.errors import UserError
from fairseq.generation.search_types import Hypothesis
from fairseq.inference.adapter_store import AdapterStore, NamedAdapter
from fairseq.inference.engine import Engine, GenerationRequest
from fairseq.inference.hub_keywords import (
    DECODE_KEYWORDS,
    DIRECTION_KEYWORDS,
    GENERATE_KEYWORDS,
    TRANSLATE_KEYWORDS,
    CallConfig,
    convert_call_keywords,
)
from fairseq.inference.hub_loading import resolve_load_values
from fairseq.inference.line_translator import LineTranslator
from fairseq.inference.renderer import Renderer
from fairseq.inference.replica_jobs import Models
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.modules.backend_module import set_backend
from fairseq.ops.device import choose_device
from fairseq.ops.selection import create_backend
from fairseq.tasks.direction import Direction
from fairseq.text.glossary import Glossary
from fairseq.utils.ragged import Ragged
from fairseq.utils.text_files import require_text_lines

_PER_SENTENCE_KEYWORDS = ("source_lang", "target_lang", "domain", "adapter")


class ScoredHypothesis(TypedDict):
    """A translation's token ids, with log-probabilities in nats."""

    tokens: Tensor
    score: float
    positional_scores: Tensor


class TransformerModel:
    """Each method takes `source_lang`, `target_lang`, and the flags that affect it as keywords, such as `lenpen=0.6`.

    The keywords of `from_pretrained` are the defaults. Invalid input raises `fairseq.errors.UserError`, a `ValueError`.
    """

    def __init__(self, flag_values: Mapping[str, Any]) -> None:
        self._defaults, self._config = flag_values, EngineConfig.from_values(flag_values)
        self._engine = Engine.load(self._config)
        self._adapters = AdapterStore(self._engine, AdapterStoreConfig.from_values(flag_values))
        self._call_counter = count()

    @classmethod
    def from_pretrained(
        cls,
        model_name_or_path: str | Path,
        checkpoint_file: str | None = None,
        data_name_or_path: str | Path = ".",
        **options: Any,
    ) -> Self:
        """Load a checkpoint of any task. `model_name_or_path` is its directory, the file itself, or a hub name.

        `checkpoint_file` defaults to the first that exists of model.pt, checkpoint_best.pt and checkpoint_last.pt.
        `options` are the flags of fairseq-translate as keywords, as in `bpe="sentencepiece"` or `cpu=True`. With a hub
        name, `revision` is a branch, a tag or a commit.
        """
        return cls(resolve_load_values(model_name_or_path, checkpoint_file, data_name_or_path, options))

    @overload
    def translate(self, sentences: str, beam: int | None = None, **options: Any) -> str: ...
    @overload
    def translate(self, sentences: Sequence[str], beam: int | None = None, **options: Any) -> list[str]: ...
    def translate(self, sentences: str | Sequence[str], beam: int | None = None, **options: Any) -> str | list[str]:
        """Return the best translation of each sentence. `source_lang`, `target_lang`, `domain` and `adapter` may be
        lists, with an entry for each sentence.
        """
        if isinstance(sentences, str):
            return self.translate([sentences], beam, **options)[0]
        lines = require_text_lines(sentences)
        per_sentence = {
            name: options.pop(name) for name in _PER_SENTENCE_KEYWORDS if isinstance(options.get(name), list | tuple)
        }
        directions = self._select_sentence_directions(len(lines), options, per_sentence)
        config = self._create_config(options | {"beam": beam})
        translator = Translator(self._engine, config.output, "the input", config.sentence_splitting)
        search = self._engine.resolve_search(config.search)
        glossaries = {direction: _get_glossary(config.glossary.glossary, direction) for direction in set(directions)}
        requests = [
            TranslationRequest(line, direction, search, config.markup, glossaries[direction])
            for line, direction in zip(lines, directions, strict=True)
        ]
        results = translator.translate(requests, self._allocate_seed_offset())
        translator.log_warnings()
        return [result.text for result in results]

    def sample(self, sentences: Any, beam: int = 1, **options: Any) -> Any:
        """`translate` with a beam of 1, as in upstream. With `sampling=True`, each call draws new samples."""
        return self.translate(sentences, beam, **options)

    @overload
    def score(self, sentences: str, translations: str, **options: Any) -> ScoredHypothesis: ...
    @overload
    def score(
        self, sentences: Sequence[str], translations: Sequence[str], **options: Any
    ) -> list[ScoredHypothesis]: ...
    def score(self, sentences: Any, translations: Any, **options: Any) -> ScoredHypothesis | list[ScoredHypothesis]:
        """Return the log-probabilities of each translation. `score` is the mean over its tokens."""
        if isinstance(sentences, str):
            return self.score([sentences], [translations], **options)[0]
        if isinstance(translations, str) or len(sentences) != len(translations):
            raise UserError(f"{len(sentences)} sentences need as many translations, in a list")
        direction = self._select_direction(self._create_config(options, DIRECTION_KEYWORDS))
        translator = LineTranslator(self._engine, OutputConfig(), "the translations")
        _, target_ids = translator.encode_lines(require_text_lines(translations), direction, is_target=True)
        targets = direction.framing.frame_target(target_ids)
        check_length_limit(targets.lengths, self._engine.max_target_length, False, "the translations")
        sources = self._frame_sources(direction, [self._encode_sentence(direction, sentence) for sentence in sentences])
        return list(map(_convert_hypothesis, self._engine.score(direction, sources, targets.to_arrays())))

    def encode(self, sentence: str, **options: Any) -> Tensor:
        """Convert source text to token ids, ending in </s>. Language tokens are added by `generate`."""
        return self._encode_sentence(self._select_direction(self._create_config(options, DIRECTION_KEYWORDS)), sentence)

    def decode(self, tokens: Tensor | Sequence[int], **options: Any) -> str:
        """Convert target token ids to text."""
        config = self._create_config(options, DECODE_KEYWORDS)
        direction = self._select_direction(config)
        ids = _validate_token_ids(tokens, len(direction.target_dictionary))
        renderer = Renderer(direction, config.output)
        return renderer.detokenize(renderer.render_subwords(Hypothesis(ids, np.zeros(len(ids)), 0.0), ""))

    @overload
    def generate(self, tokens: Tensor, beam: int | None = None, **options: Any) -> list[ScoredHypothesis]: ...
    @overload
    def generate(
        self, tokens: list[Tensor], beam: int | None = None, **options: Any
    ) -> list[list[ScoredHypothesis]]: ...
    def generate(self, tokens: Tensor | list[Tensor], beam: int | None = None, **options: Any) -> Any:
        """Return all hypotheses, best first, for token ids from `encode`."""
        if isinstance(tokens, Tensor) and tokens.dim() == 1:
            return self.generate([tokens], beam, **options)[0]
        config = self._create_config(options | {"beam": beam}, GENERATE_KEYWORDS)
        direction = self._select_direction(config)
        beam_size = self._engine.resolve_search(config.search).beam
        search = self._engine.resolve_search(config.search, nbest=beam_size)
        sources = enumerate(self._frame_sources(direction, list(tokens)), self._allocate_seed_offset())
        results = self._engine.generate(
            [GenerationRequest(direction, source, search, index) for index, source in sources]
        )
        return [list(map(_convert_hypothesis, hypotheses)) for hypotheses in results]

    def list_adapters(self) -> list[str]:
        """Return the names in `adapter_dir`, which the keyword `adapter` selects from."""
        return self._adapters.list_names()

    def eval(self) -> Self:
        """The model is always in evaluation mode; upstream's scripts call this."""
        return self

    def to(self, where: torch.device | torch.dtype | str) -> Self:
        """Move to a device, or set the precision of matrix multiplications."""
        if isinstance(where, torch.dtype) and where not in (torch.float32, torch.bfloat16, torch.float16, torch.int8):
            raise UserError(f"the precision can be float32, bfloat16, float16 or int8, not {where}")
        device_config, replicas = self._config.device, self._engine.replicas
        if isinstance(where, torch.dtype):
            self._engine.configure_models(partial(_set_precision, device_config.backend, where))
        elif replicas is None:
            device = torch.empty(0, device=where).device  # with its index
            self._engine.configure_models(partial(_set_device, device_config.backend, device))
        elif torch.device(where).type != choose_device(device_config).type:
            raise UserError(
                f"the {replicas.count} replicas of distributed_world_size cannot move to {where}; "
                "choose their devices in from_pretrained, with cpu and device_id"
            )
        self._engine.clear_directions()
        self._adapters.clear_cache()
        return self

    def cuda(self, index: int = 0) -> Self:
        return self.to(torch.device("cuda", index))

    def cpu(self) -> Self:
        return self.to("cpu")

    def half(self) -> Self:
        return self.to(torch.float16)

    def _create_config(
        self, keywords: Mapping[str, Any], accepted_names: Collection[str] = TRANSLATE_KEYWORDS
    ) -> CallConfig:
        """`keywords` override those of `from_pretrained`. Upstream's `verbose` only affects logging, and is ignored."""
        keywords = {name: value for name, value in keywords.items() if name != "verbose"}
        defaults = dict(self._defaults)
        if keywords.get("sampling"):
            defaults = {name: value for name, value in defaults.items() if not name.startswith("beam_threshold")}
        return CallConfig.from_values({**defaults, **convert_call_keywords(keywords, accepted_names)})

    def _select_direction(self, config: CallConfig, adapter: NamedAdapter | None = None) -> Direction:
        adapter = adapter or self._adapters.get_adapter(config.adapter.adapter)
        return adapter.select_direction(config.languages, config.domain.domain)

    def _select_sentence_directions(
        self, sentence_count: int, shared_keywords: Mapping[str, Any], per_sentence: Mapping[str, Sequence[Any]]
    ) -> list[Direction]:
        """Return each sentence's direction. `per_sentence` has the keywords with one value for each sentence."""
        for name, values in per_sentence.items():
            if len(values) != sentence_count:
                noun = "languages" if name.endswith("_lang") else f"{name}s"
                raise UserError(f"{sentence_count} sentences need as many {noun} in {name}, not {len(values)}")
        rows = list(zip(*per_sentence.values(), strict=True)) if per_sentence else [()] * sentence_count
        directions, get_adapter = {}, cache(self._adapters.get_adapter)  # one version of each name for all sentences
        for row in dict.fromkeys(rows):
            config = self._create_config({**shared_keywords, **dict(zip(per_sentence, row, strict=True))})
            directions[row] = self._select_direction(config, get_adapter(config.adapter.adapter))
        return [directions[row] for row in rows]

    def _allocate_seed_offset(self) -> int:
        """Return a different offset for each call, so that repeated calls draw different samples."""
        return next(self._call_counter) << 32

    def _encode_sentence(self, direction: Direction, sentence: str) -> Tensor:
        translator = LineTranslator(self._engine, OutputConfig(), "the input")
        _, token_ids = translator.encode_lines(require_text_lines([sentence]), direction)
        return torch.from_numpy(token_ids.tokens)

    def _frame_sources(self, direction: Direction, sentences: list[Tensor]) -> list[np.ndarray]:
        if not sentences:
            return []
        ids = [_validate_token_ids(tokens, len(direction.source_dictionary)) for tokens in sentences]
        framed = direction.framing.frame_source(Ragged.from_arrays(ids))
        check_length_limit(framed.lengths, self._engine.max_source_length, False, "the input")
        return framed.to_arrays()


@torch.inference_mode(False)
def _set_precision(backend_name: str | None, precision: torch.dtype, models: Models) -> None:
    for model in models:
        if model.backend.precision != precision:
            set_backend(model, create_backend(backend_name, model.device, precision, model.head_dim))


@torch.inference_mode(False)
def _set_device(backend_name: str | None, device: torch.device, models: Models) -> None:
    for model in models:
        name = None if device != model.device and backend_name != "reference" else backend_name
        set_backend(model, create_backend(name, device, model.backend.precision, model.head_dim))


def _get_glossary(path: Path | None, direction: Direction) -> Glossary | None:
    """Return the glossary of `path`, which is read again only if the file has changed."""
    if path is None:
        return None
    status = path.stat()
    return _read_glossary_version(path, direction.lang_pair.pair, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=16)
def _read_glossary_version(path: Path, pair: LangPair, file_version: tuple[int, ...]) -> Glossary:
    """`file_version` is only part of the cache key."""
    return read_glossary(path, pair)


def _validate_token_ids(tokens: Tensor | Sequence[int], vocab_size: int) -> np.ndarray:
    ids = torch.as_tensor(tokens).cpu().long().numpy()
    if ids.ndim != 1 or not len(ids) or ids.min() < 0 or ids.max() >= vocab_size:
        raise UserError(f"expected one sentence's ids, from 0 to {vocab_size - 1}")
    return ids


def _convert_hypothesis(hypothesis: Hypothesis) -> ScoredHypothesis:
    scores = torch.tensor(hypothesis.token_scores, dtype=torch.float32)
    return ScoredHypothesis(tokens=torch.tensor(hypothesis.tokens), score=hypothesis.score, positional_scores=scores)
