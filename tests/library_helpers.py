"""Creating peft adapters, and comparing our greedy output with that of transformers, peft and CTranslate2."""

import math
from typing import NamedTuple

import pytest
import torch
from helpers import read_lines, run_command, write_lines
from tiny_pretrained import CODES

SENTENCE_COUNT = 3
MAX_LENGTH = 40  # generated tokens, including a language token and </s>


class Translation(NamedTuple):
    text: str
    scores: list[float]  # the natural logarithm of each token's probability


def read_sources(raw):
    return read_lines(raw / "test.de")[:SENTENCE_COUNT]


def get_direction_flags(family):
    return "-s {} -t {}".format(*CODES[family])


def save_random_peft_adapter(base_name, directory, up_std=0.05, **settings):
    """Save a LoRA adapter with random factors, and return the peft model."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    base_model = AutoModelForSeq2SeqLM.from_pretrained(base_name)
    model = get_peft_model(base_model, LoraConfig(task_type="SEQ_2_SEQ_LM", **settings)).eval()
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=up_std)
    model.save_pretrained(directory)
    return model


def translate_greedily(sources, directory, *flags):
    """Return the translations of our greedy search in float32."""
    input_path = write_lines(directory / "sources.txt", sources)
    search_flags = f"--fp32 --beam 1 --max-len-a 0 --max-len-b {MAX_LENGTH - 1} --min-len 0"
    result = run_command("interactive", search_flags, "--input", input_path, *flags)
    return [
        Translation(" ".join(text.split()), [float(score) * math.log(2) for score in scores.split()])
        for text, scores in zip(result.get_texts("D"), result.get_texts("P"), strict=True)
    ]


def load_tokenizer(directory):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(directory)


def _decode(tokenizer, token_ids):
    return " ".join(tokenizer.decode(token_ids, skip_special_tokens=True).split())


@torch.no_grad()
def translate_with_model(model, tokenizer, sources, **settings):
    """Return the greedy translations of a transformers or peft model."""
    settings |= {"num_beams": 1, "max_length": MAX_LENGTH + 1, "return_dict_in_generate": True, "output_logits": True}
    translations = []
    for source in sources:
        output = model.generate(**tokenizer(source, return_tensors="pt"), **settings)
        token_ids = output.sequences[0, 1:]
        scores = torch.cat(output.logits).log_softmax(-1).gather(1, token_ids[:, None])[:, 0]
        translations.append(Translation(_decode(tokenizer, token_ids), scores.tolist()))
    return translations


def translate_with_export(format_name, directory, sources):
    """Load `directory` with the library `format_name`, as docs/export.md shows, and return its greedy translations."""
    import ctranslate2
    from peft import AutoPeftModelForSeq2SeqLM
    from transformers import AutoModelForSeq2SeqLM, GenerationConfig

    tokenizer, generation_config = load_tokenizer(directory), GenerationConfig.from_pretrained(directory)
    if format_name == "peft":
        model = AutoPeftModelForSeq2SeqLM.from_pretrained(directory)
        return translate_with_model(model, tokenizer, sources, generation_config=generation_config)
    if format_name == "transformers":
        model, report = AutoModelForSeq2SeqLM.from_pretrained(directory, output_loading_info=True)
        assert not any(report.values()), report
        return translate_with_model(model, tokenizer, sources)
    translator = ctranslate2.Translator(str(directory), intra_threads=1)
    source_tokens = [tokenizer.convert_ids_to_tokens(tokenizer.encode(source)) for source in sources]
    first_id = generation_config.forced_bos_token_id
    prefixes = None if first_id is None else [tokenizer.convert_ids_to_tokens([first_id])] * len(sources)
    results = translator.translate_batch(
        source_tokens, prefixes, beam_size=1, min_decoding_length=0, max_decoding_length=MAX_LENGTH - 1
    )
    hypotheses = [result.hypotheses[0] for result in results]
    return [
        Translation(_decode(tokenizer, tokenizer.convert_tokens_to_ids(tokens)), scored.log_probs)
        for tokens, scored in zip(hypotheses, translator.score_batch(source_tokens, hypotheses), strict=True)
    ]


def have_same_scores(actual, expected):
    """Scores are aligned at the end, since ours omit a forced language token."""
    return all(
        first.scores[-len(second.scores) :] == pytest.approx(second.scores, abs=1e-3)
        for first, second in zip(actual, expected, strict=True)
    )


def assert_same_translations(actual, expected):
    texts, expected_texts = ([translation.text for translation in translations] for translations in (actual, expected))
    assert texts == expected_texts and any(texts), (texts, expected_texts)
    assert have_same_scores(actual, expected), (actual, expected)
