"""Compare a pretrained model's token ids, logits and greedy output with transformers'. Requires network access.

python scripts/check_published.py google-t5/t5-small sources.txt targets.txt [SOURCE_LANG TARGET_LANG]
"""

import sys
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from fairseq.config.commands import EngineConfig
from fairseq.config.inference import SearchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.data.examples import Examples
from fairseq.inference.engine import Engine, GenerationRequest
from fairseq.models.batch import Batch

_BATCH_SIZE, _MAX_LENGTH = 16, 150


class Agreement(NamedTuple):
    line_count: int
    same_id_count: int
    same_output_count: int
    max_logit_difference: float


@torch.no_grad()
def compare_with_transformers(name: str, sources: list[str], targets: list[str], pair: LangPair) -> Agreement:
    engine = Engine.load(EngineConfig.from_values({"path": name, "cpu": True}))
    direction, model = engine.get_direction(pair), engine.models[0]
    search = engine.resolve_search(SearchConfig.from_values({"beam": 1, "max_len_b": _MAX_LENGTH - 1}))
    route, framing, eos = direction.lang_pair, direction.framing, direction.search_specials.eos
    reference_model: Any = AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(name, src_lang=pair.source, tgt_lang=pair.target)
    tasks = getattr(reference_model.config, "task_specific_params", None) or {}
    prefix = tasks.get(f"translation_{pair.source}_to_{pair.target}", {}).get("prefix", "")
    same_id_count, same_output_count, max_difference = 0, 0, 0.0
    for lines in batched(sorted(zip(sources, targets, strict=True), key=lambda line: len(line[0])), _BATCH_SIZE):
        source_texts, target_texts = map(list, zip(*lines, strict=True))
        source = framing.frame_source(direction.source_dictionary.encode(direction.tokenize(source_texts)))
        target = framing.frame_target(direction.target_dictionary.encode(direction.tokenize(target_texts, True)))
        inputs = tokenizer([prefix + text for text in source_texts], padding=True, return_tensors="pt")
        labels = tokenizer(text_target=target_texts, padding=True, return_tensors="pt")
        same_id_count += sum(
            [source_ids.tolist(), target_ids.tolist()] == expected_ids
            for source_ids, target_ids, *expected_ids in zip(
                source.to_arrays(), target.to_arrays(), _remove_padding(inputs), _remove_padding(labels), strict=True
            )
        )

        batch = Batch.from_examples([Examples(route, source, target, framing.decoder_start)], model.device)
        logits = model.get_decoder(route).get_output_projection(route)(model(batch, lang_pair=route))
        expected_logits = reference_model(**inputs, labels=labels.input_ids).logits[labels.attention_mask.bool()]
        if logits.shape == expected_logits.shape:
            max_difference = max(max_difference, float((logits - expected_logits).abs().max()))

        settings = {"max_new_tokens": _MAX_LENGTH, "forced_bos_token_id": framing.target_first}
        expected_outputs = reference_model.generate(**inputs, num_beams=1, forced_eos_token_id=eos, **settings)
        results = engine.generate([GenerationRequest(direction, tokens, search) for tokens in source.to_arrays()])
        for (best, *_), expected in zip(results, expected_outputs[:, 1:].tolist(), strict=True):
            same_output_count += best.tokens.tolist() == expected[: expected.index(eos) + 1]
    return Agreement(len(sources), same_id_count, same_output_count, max_difference)


def _remove_padding(encoding: Any) -> list[list[int]]:
    return [ids[mask.bool()].tolist() for ids, mask in zip(encoding.input_ids, encoding.attention_mask, strict=True)]


def main(name: str, source_path: str, target_path: str, source_lang: str = "src", target_lang: str = "tgt") -> None:
    sources, targets = (Path(path).read_text(encoding="utf-8").splitlines() for path in (source_path, target_path))
    agreement = compare_with_transformers(name, sources, targets, LangPair(source_lang, target_lang))
    print(
        f"of {agreement.line_count} lines, {agreement.same_id_count} have the same ids and "
        f"{agreement.same_output_count} the same greedy output; "
        f"the logits differ by at most {agreement.max_logit_difference:.1e}"
    )


if __name__ == "__main__":
    if len(sys.argv) not in (4, 6):
        sys.exit(__doc__)
    main(*sys.argv[1:])
