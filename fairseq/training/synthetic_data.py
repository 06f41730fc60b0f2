"""Synthesizing sentence pairs from monolingual text: by denoising, back-translation or distillation.

The corpus holds the monolingual text. The trainer passes each micro-batch through `Synthesizer.synthesize` before the
forward pass, so translations come from the current weights, unless there is a teacher.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from fairseq.config.inference import SearchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.config.training import SyntheticDataConfig
from fairseq.data import noise
from fairseq.data.corpus import Bitext
from fairseq.data.examples import Examples, SynthesisMethod
from fairseq.data.indexed import IndexedSentences
from fairseq.errors import UserError
from fairseq.generation.device_search.scheduler import can_search_on_device, get_scheduler
from fairseq.generation.search_types import Hypothesis, SearchRequest
from fairseq.generation.sequence_generator import SequenceGenerator
from fairseq.models.translation_model import TranslationModel
from fairseq.tasks.direction import Direction
from fairseq.text.dictionary import SpecialIds
from fairseq.training.teacher import Teacher
from fairseq.utils.ragged import Ragged

_GREEDY_SEARCH = SearchConfig(beam=1, max_len_a=2, max_len_b=5)


def list_synthetic_pairs(config: SyntheticDataConfig) -> tuple[LangPair, ...]:
    return *(LangPair(language, language) for language in config.denoise), *config.backtranslate, *config.distil


@dataclass(frozen=True)
class _SynthesisSpec:
    method: SynthesisMethod
    direction: Direction  # of the synthetic pairs
    language: str  # of the monolingual text
    translation_path: Sequence[Direction] = ()  # from `language` to the synthetic side; empty for denoising
    teacher: Teacher | None = None  # translates in place of the trained model


class Synthesizer:
    def __init__(
        self,
        config: SyntheticDataConfig,
        model: TranslationModel,
        get_direction: Callable[[LangPair], Direction],
        teacher: Teacher | None = None,
    ) -> None:
        self._config, self._model, self._get_direction, self._teacher = config, model, get_direction, teacher
        self._specs = self._create_specs()
        self._specs_by_key = {(spec.method, spec.direction.lang_pair): spec for spec in self._specs}

    def add_bitexts(
        self, parallel_bitexts: Sequence[Bitext], load_monolingual: Callable[[str], list[IndexedSentences]]
    ) -> list[Bitext]:
        """Return `parallel_bitexts`, followed by one bitext for each input file of each synthesis method.

        Denoising also uses its language's side of the parallel text. A model's own translation never does: if the
        corpus is multi-way parallel, the model could have memorized such a line in the other language too.
        A teacher also translates the sources of its pair's parallel text.
        """
        denoised_pairs = {LangPair(language, language) for language in self._config.denoise}
        parallel_bitexts = [bitext for bitext in parallel_bitexts if bitext.lang_pair.pair not in denoised_pairs]
        bitexts = list(parallel_bitexts)
        for spec in self._specs:
            direction, language = spec.direction, spec.language
            texts, monolingual_pair = load_monolingual(language), LangPair(language, language)
            if spec.teacher:
                texts += [bitext.source for bitext in parallel_bitexts if bitext.lang_pair == direction.lang_pair]
            if spec.method is SynthesisMethod.DENOISING:
                texts = _find_parallel_sides(parallel_bitexts, language) + texts
                if not texts:
                    raise UserError(
                        f"--denoise {language} finds no text: preprocess some as the pair {monolingual_pair}"
                    )
            elif not texts:
                raise UserError(
                    f"{spec.method.value} {direction.lang_pair} needs text in {language}: "
                    f"preprocess it as the pair {monolingual_pair}"
                )
            bitexts += [Bitext(direction.lang_pair, direction.framing, text, text, spec.method) for text in texts]
        return bitexts

    def synthesize(self, examples: Examples) -> Examples:
        """Return framed pairs for monolingual `examples`, and parallel `examples` unchanged."""
        if examples.synthesis_method is None:
            return examples
        spec, sentences = self._specs_by_key[examples.synthesis_method, examples.lang_pair], examples.source
        match spec.method:
            case SynthesisMethod.DENOISING:
                source = noise.add_denoising_noise(sentences, self._config.denoise_rate, noise.create_batch_generator())
                target = sentences
            case SynthesisMethod.BACKTRANSLATION:
                source, target = self._translate(spec, sentences), sentences
            case SynthesisMethod.DISTILLATION:
                source, target = _drop_repetitive_pairs(sentences, self._translate(spec, sentences))
        framing = spec.direction.framing
        return Examples(
            examples.lang_pair, framing.frame_source(source), framing.frame_target(target), examples.decoder_start
        )

    def _create_specs(self) -> list[_SynthesisSpec]:
        config, specs = self._config, []
        for language in config.denoise:
            direction = self._get_chainable_direction(LangPair(language, language))
            specs.append(_SynthesisSpec(SynthesisMethod.DENOISING, direction, language))
        for pair in config.backtranslate:
            path = self._create_translation_path(pair.target, config.backtranslate_via, pair.source)
            specs.append(_SynthesisSpec(SynthesisMethod.BACKTRANSLATION, self._get_direction(pair), pair.target, path))
        for pair in config.distil:
            direction = self._get_direction(pair)
            if self._teacher:
                path = [self._teacher.create_direction(direction)]
            elif len(path := self._create_translation_path(pair.source, config.distil_via, pair.target)) == 1:
                raise UserError(
                    f"--distil {pair} cannot pivot through {config.distil_via}: see --distil-via and --distil-teacher"
                )
            specs.append(_SynthesisSpec(SynthesisMethod.DISTILLATION, direction, pair.source, path, self._teacher))
        return specs

    def _create_translation_path(self, source: str, pivot: str | None, target: str) -> list[Direction]:
        languages = [source, pivot, target] if pivot and pivot not in (source, target) else [source, target]
        return [self._get_chainable_direction(LangPair(*step)) for step in pairwise(languages)]

    def _get_chainable_direction(self, pair: LangPair) -> Direction:
        """Require that the decoder's token ids for `pair.target` are valid input for the encoder of that language."""
        identity_direction = self._get_direction(LangPair(pair.target, pair.target))
        if not identity_direction.source_dictionary.extends(identity_direction.target_dictionary):
            raise UserError(f"the model's encoder and decoder have different dictionaries for {pair.target}")
        return self._get_direction(pair)

    def _translate(self, spec: _SynthesisSpec, sentences: Ragged) -> Ragged:
        """Translate through each direction of `spec.translation_path` in sequence, with dropout disabled."""
        model = spec.teacher.prepare_model(self._model.backend) if spec.teacher else self._model
        was_training, max_length = model.training, self._model.architecture.max_source_positions - 2
        model.eval()
        try:
            for direction in spec.translation_path:
                framing, prefix = direction.framing, direction.framing.prefix
                requests = [
                    SearchRequest(source, prefix, (), direction.lang_pair, framing.decoder_start)
                    for source in framing.frame_source(sentences).to_arrays()
                ]
                results = _generate(model, requests, direction.target_dictionary.specials, max_length)
                sentences = Ragged.from_arrays([hypotheses[0].tokens[len(prefix) :] for hypotheses in results])
        finally:
            model.train(was_training)
        return sentences


def _generate(
    model: TranslationModel, requests: list[SearchRequest], specials: SpecialIds, max_length: int
) -> list[list[Hypothesis]]:
    if can_search_on_device([model], _GREEDY_SEARCH):
        scheduler = get_scheduler(model, _GREEDY_SEARCH.beam)
        return scheduler.generate(requests, _GREEDY_SEARCH, lambda _: (specials, None), max_length)
    generator = SequenceGenerator([model], _GREEDY_SEARCH, specials)
    generator.max_output_length = min(generator.max_output_length, max_length)
    return generator.generate(requests)


def _find_parallel_sides(bitexts: Sequence[Bitext], language: str) -> list[IndexedSentences]:
    """Return the target sides in `language` or, if there are none, the source sides."""
    targets = [bitext.target for bitext in bitexts if bitext.lang_pair.target == language]
    return targets or [bitext.source for bitext in bitexts if bitext.lang_pair.source == language]


def _drop_repetitive_pairs(sources: Ragged, targets: Ragged) -> tuple[Ragged, Ragged]:
    """Drop the pairs whose target repeats a trigram. If all do, keep the shortest, since a batch cannot be empty.

    Greedy search sometimes produces repetitions, and training on them makes the model produce more.
    """
    pairs = list(zip(sources.to_arrays(), targets.to_arrays(), strict=True))
    retained = [(source, target) for source, target in pairs if not _has_repeated_trigram(target.tolist())]
    retained = retained or [pairs[targets.lengths.argmin()]]
    return Ragged.from_arrays([source for source, _ in retained]), Ragged.from_arrays(
        [target for _, target in retained]
    )


def _has_repeated_trigram(tokens: list[int]) -> bool:
    return len(set(zip(tokens, tokens[1:], tokens[2:], strict=False))) < len(tokens) - 2
