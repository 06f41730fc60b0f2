"""Which adapters a model has, and which of them a direction passes through.

An adapter's name gives its kind: `de`, `pair:de-en`, `family:germanic` or `domain:news`. On each side a direction takes
one adapter of the model's kind, and then that of its domain.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Self

from fairseq.config.lang_pair import SIDES, LangPair
from fairseq.config.model import ArchitectureConfig
from fairseq.data.routed_pair import AdapterSegment, RoutedPair
from fairseq.errors import UserError, format_list
from fairseq.models.translation_model import parse_adapter_name
from fairseq.utils.serialization import Key

logger = logging.getLogger(__name__)


def get_adapter_kind(name: str) -> str:
    return name.rpartition(":")[0] or "language"


@dataclass(frozen=True)
class AdapterEntry:
    # The stacks that it was trained for, even if it is on none of their layers.
    stacks: Annotated[tuple[str, ...], Key("stacks")] = ()
    members: Annotated[tuple[str, ...], Key("members")] = ()  # a family's languages
    is_added: Annotated[bool, Key("is_added")] = False  # its language was added to the parent, with a new vocabulary
    # The kind of the adapters that were frozen and active during its training, and that it therefore needs.
    base_kind: Annotated[str | None, Key("beside")] = None
    base_parts: Annotated[tuple[str, ...], Key("base")] = ()  # those adapters, each with its side, as in encoder.de
    is_outdated: Annotated[bool, Key("is_outdated")] = (
        False  # a later run changed the weights that this domain depends on
    )


@dataclass(frozen=True)
class AdapterRegistry:
    architecture: ArchitectureConfig
    entries: Mapping[str, AdapterEntry] = field(default_factory=dict)
    file_domains: tuple[str, ...] = ()  # the domains loaded with --adapters

    @classmethod
    def from_tensor_names(cls, architecture: ArchitectureConfig, tensor_names: Iterable[str]) -> Self:
        """For the original fork's checkpoints and format version 1, which have adapters by language on every layer."""
        registry = cls(architecture)
        for tensor_name in tensor_names:
            if name := parse_adapter_name(tensor_name):
                side = "encoder" if ".encoder.layers." in f".{tensor_name}" else "decoder"
                registry = registry._with_stack(name, side, name, AdapterEntry())
        return registry

    @cached_property
    def added_languages(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.is_added]

    @property
    def domains(self) -> list[str]:
        return [name.removeprefix("domain:") for name in self.entries if get_adapter_kind(name) == "domain"]

    @property
    def kind(self) -> str | None:
        """The kind of the adapters that every direction needs. Those of domains and added languages do not count."""
        kinds = (get_adapter_kind(name) for name, entry in self.entries.items() if not entry.is_added)
        return next((kind for kind in kinds if kind != "domain"), None)

    def select_domain(self, requested: str | None) -> str | None:
        """A domain applies if --domain names it or if its file was given, never just because the model has it."""
        if requested is None and len(self.file_domains) > 1:
            raise UserError(f"choose among the files' domains with --domain: {format_list(self.file_domains)}, or none")
        if requested not in (None, "none", *self.domains):
            raise UserError(f"the model has no adapters for the domain {requested}; it has {format_list(self.domains)}")
        domain = None if requested == "none" else requested or next(iter(self.file_domains), None)
        if domain:
            self.require_current(f"domain:{domain}")
        return domain

    def require_current(self, name: str) -> None:
        if self.entries[name].is_outdated:
            raise UserError(
                f"{name} was trained over weights that a later run changed; use the earlier checkpoint, "
                f"or train it again with --finetune --domain {name.removeprefix('domain:')}"
            )

    def require_base_kinds(self) -> None:
        for name, entry in self.entries.items():
            if entry.base_kind and entry.base_kind != self.kind:
                raise UserError(f"{name} was trained beside adapters by {entry.base_kind}; load those too")

    def distinguishes(self, target_languages: Iterable[str]) -> bool:
        """Whether adapters alone tell the model which of `target_languages` to generate."""
        parent_languages = set(target_languages) - set(self.added_languages)
        if self.kind == "family":
            return len(set(map(self._get_family, parent_languages))) == len(parent_languages)
        return self.kind is not None or len(parent_languages) < 2

    def describe_missing(self, pair: LangPair, domain: str | None) -> str | None:
        """Name an adapter that `pair` needs and the model lacks. A model with adapters depends on them."""
        for side, language in zip(SIDES, pair.languages, strict=True):
            stack = self._get_stack_name(side, language)
            for name in self._get_adapter_names(pair, language, self.kind, domain):
                if stack not in self.entries.get(name, AdapterEntry()).stacks:
                    present = format_list(other for other, entry in self.entries.items() if stack in entry.stacks)
                    return f"{pair} needs an adapter for {name} in the {side}, which has: {present}"
        return None

    def route(self, pair: LangPair, domain: str | None) -> RoutedPair:
        if problem := self.describe_missing(pair, domain):
            remedy = "give --domain none" if domain and not self.describe_missing(pair, None) else "use the parent"
            raise UserError(f"{problem}. Load one with --adapters, train one with --finetune, or {remedy}")
        encoder_names, decoder_names = (
            self._get_adapter_names(pair, language, self.kind or "language", domain) for language in pair.languages
        )
        return RoutedPair(*pair.languages, (AdapterSegment(encoder_names),), (AdapterSegment(decoder_names),))

    def plan_training(
        self, pairs: Sequence[LangPair], kind: str | None, families: Mapping[str, Sequence[str]], domain: str | None
    ) -> tuple["AdapterRegistry", set[str]]:
        """Return the registry with the adapters that a run on `pairs` trains, and their names.

        A run for a domain trains nothing else, and neither does one whose every pair has an added language. So all
        other translations are unchanged.
        """
        kind = kind or ("family" if families else self.kind or "language")
        if self.kind not in (None, kind) or (families and kind != "family"):
            raise UserError(f"adapters by {'family' if families else kind} do not go with those by {self.kind or kind}")
        family_entries = {f"family:{name}": AdapterEntry(members=tuple(members)) for name, members in families.items()}
        registry, trained_names = self.merge(family_entries, "--adapter-families"), set()
        new_entry = AdapterEntry(base_kind=registry.kind if domain else None)
        trains_only_added = all(set(pair.languages) & set(self.added_languages) for pair in pairs)
        for pair in pairs:
            for side, language in zip(SIDES, pair.languages, strict=True):
                if domain or language in self.added_languages or not trains_only_added:
                    name = registry._get_adapter_names(pair, language, kind, domain)[-1]
                    if kind == "family" and not domain and name not in registry.entries:
                        raise UserError(f"{language} is in no family; list it in --adapter-families")
                    registry = registry._with_stack(name, side, language, new_entry)
                    trained_names.add(name)
        return registry, trained_names

    def merge(self, entries: Mapping[str, AdapterEntry], origin: object) -> Self:
        """Return the registry with `entries`. An existing one gains their stacks and members. Errors name `origin`."""
        registry = self
        for name, entry in entries.items():
            existing, kind = registry.entries.get(name, entry), get_adapter_kind(name)
            if not existing.is_added and kind not in ("domain", registry.kind or kind):
                raise UserError(f"{origin} has adapters by {kind}, which do not go with those by {registry.kind}")
            for language in entry.members:
                if (other := registry._get_family(language)) in registry.entries and other != name:
                    raise UserError(f"{origin} puts {language} into {name}, but it is in {other}")
            stacks = tuple(dict.fromkeys(existing.stacks + entry.stacks))
            members = tuple(dict.fromkeys(existing.members + entry.members))
            registry = registry.with_entries({name: replace(existing, stacks=stacks, members=members)})
        return registry

    def with_entries(self, entries: Mapping[str, AdapterEntry]) -> Self:
        return replace(self, entries={**self.entries, **entries})

    def mark_outdated(self, name: str) -> Self:
        if not self.entries[name].is_outdated:
            logger.warning(f"this run changes what {name} was trained over, so that needs training again afterwards")
        return self.with_entries({name: replace(self.entries[name], is_outdated=True)})

    def _with_stack(self, name: str, side: str, language: str, entry: AdapterEntry) -> Self:
        return self.merge({name: replace(entry, stacks=(self._get_stack_name(side, language),))}, "this run")

    def _get_stack_name(self, side: str, language: str) -> str:
        is_shared = not self.architecture.is_multilingual or getattr(self.architecture, f"share_{side}s")
        return side if is_shared else f"{side} of {language}"

    def _get_family(self, language: str) -> str:
        families = (name for name, entry in self.entries.items() if language in entry.members)
        return next(families, f"the family of {language}")

    def _get_adapter_names(
        self, pair: LangPair, language: str, kind: str | None, domain: str | None
    ) -> tuple[str, ...]:
        """Return the adapters on the side of `pair` that has `language`, in the order in which they apply."""
        name_by_kind = {"language": language, "pair": f"pair:{pair}", "family": self._get_family(language)}
        base_name = language if language in self.added_languages else name_by_kind.get(kind or "")
        return tuple(filter(None, (base_name, domain and f"domain:{domain}")))
