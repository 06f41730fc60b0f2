"""The adapters that an adapter was trained over: its base. It is valid only over those same weights.

A base is listed by part, which is an adapter on one side, as in `encoder.de`. A run may add the other side later.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fairseq.config.lang_pair import SIDES
from fairseq.data.routed_pair import RoutedPair
from fairseq.errors import UserError, format_list
from fairseq.models.translation_model import TranslationModel, parse_adapter_name
from fairseq.tasks.adapter_registry import AdapterRegistry, get_adapter_kind

Fingerprints = dict[str, str]  # by part


def get_adapter_name(part: str) -> str:
    return part.partition(".")[2]


def _list_parts(route: RoutedPair) -> list[str]:
    return [f"{side}.{name}" for side, names in zip(SIDES, route.adapters, strict=True) for name in names]


def record_bases(
    registry: AdapterRegistry, routes: Sequence[RoutedPair], trained_names: Collection[str]
) -> AdapterRegistry:
    """Record the frozen adapters on the `routes` of each trained one, and mark domains whose base this run changes."""
    entries, all_trained_parts = dict(registry.entries), set()
    for parts in map(_list_parts, routes):
        trained_parts = {part for part in parts if get_adapter_name(part) in trained_names}
        all_trained_parts |= trained_parts
        for name in map(get_adapter_name, trained_parts):
            base_parts = tuple(sorted({*entries[name].base_parts, *parts} - trained_parts))
            entries[name] = replace(entries[name], base_parts=base_parts, is_outdated=False)
    registry = registry.with_entries(entries)
    for name in (f"domain:{domain}" for domain in registry.domains):
        if name in trained_names:
            registry = registry.with_entries({name: replace(entries[name], base_kind=registry.kind)})
        elif entries[name].base_kind != registry.kind or all_trained_parts & set(entries[name].base_parts):
            registry = registry.mark_outdated(name)
    return registry


def compute_fingerprints(model: TranslationModel) -> Fingerprints:
    digests: dict[str, hashlib._Hash] = {}
    for key, parameter in sorted(model.named_parameters()):
        if name := parse_adapter_name(key):
            side = "encoder" if "encoder" in key.partition(".adapters.")[0].split(".") else "decoder"
            digest = digests.setdefault(f"{side}.{name}", hashlib.sha256())
            digest.update(key.encode())
            digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return {part: digest.hexdigest()[:16] for part, digest in digests.items()}


def _select_shared_parts(registry: AdapterRegistry, parts: Iterable[str]) -> set[str]:
    """Return the parts of the adapters that every direction needs: by language, pair or family."""
    names = {
        name for name, entry in registry.entries.items() if not entry.is_added and get_adapter_kind(name) != "domain"
    }
    return {part for part in parts if get_adapter_name(part) in names}


def get_base_fingerprints(registry: AdapterRegistry, name: str, fingerprints: Fingerprints) -> Fingerprints:
    """An added language is used with every other language, so all of their adapters count as its base.

    The same applies to a domain from before format version 3, whose base was not recorded.
    """
    entry = registry.entries[name]
    parts = set(entry.base_parts)
    if entry.is_added or (entry.base_kind and not entry.base_parts):
        parts |= _select_shared_parts(registry, fingerprints)
    return {part: fingerprints[part] for part in sorted(parts & fingerprints.keys())}


def require_same_base(
    registry: AdapterRegistry,
    name: str,
    expected: Fingerprints,
    fingerprints: Fingerprints,
    source_paths: Mapping[str, Path],
) -> None:
    """`source_paths` has each adapter's file. Parts of the base may be absent, since a direction needs only two."""
    parts = [part for part in expected.keys() & fingerprints.keys() if expected[part] != fingerprints[part]]
    depends_on_shared = registry.entries[name].is_added or get_adapter_kind(name) == "domain"
    if depends_on_shared and expected.keys().isdisjoint(fingerprints):
        parts += _select_shared_parts(registry, fingerprints)
    if mismatched_names := sorted(set(map(get_adapter_name, parts))):
        raise UserError(
            f"{name} in {source_paths[name]} was not trained over the adapters for "
            f"{format_list(mismatched_names[:5])} in {source_paths[mismatched_names[0]]}; "
            "load it onto the model that it was trained from, or train it again over these"
        )
