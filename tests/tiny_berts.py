"""BERTs with random weights, whose vocabularies come from a corpus."""

import json
import re
from collections import Counter

import torch

# As in the real BERTs, the special tokens' indices differ from a fairseq dictionary's and between the two models,
# and the German vocabulary contains an empty symbol.
SPECIALS = {
    "de": ["[PAD]", "", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    "en": ["[PAD]", *(f"[unused{index}]" for index in range(6)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
}


def write_bert(directory, language, lines, *, lowercase, width, seed=0):
    """Write a two-layer BERT of hidden size `width`, with a vocabulary built from `lines`."""
    from transformers import BertConfig, BertForMaskedLM

    text = " ".join(lines).lower() if lowercase else " ".join(lines)
    characters = sorted(set(text + "[]#'-,.0123456789") - {" "})
    word_counts = Counter(re.findall(r"\w\w+", text))
    # The rarest 10% of the words are split into characters.
    words = [word for word, _ in word_counts.most_common(len(word_counts) * 9 // 10)]
    symbols = [*SPECIALS[language], *characters, *(f"##{character}" for character in characters), *words]
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 48, "num_attention_heads": width // 16, "num_hidden_layers": 2}
    model = BertForMaskedLM(BertConfig(vocab_size=len(symbols), max_position_embeddings=96, **sizes))
    for name, parameter in model.named_parameters():
        # As in a trained model, biases and norms are not constant, and the embeddings have the largest magnitude.
        noise_scale = 0.3 if "word_emb" in name or "position_emb" in name else 0.03
        parameter.data += noise_scale * torch.randn_like(parameter)
    model.save_pretrained(directory)
    (directory / "vocab.txt").write_text("".join(f"{symbol}\n" for symbol in symbols), encoding="utf-8")
    (directory / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": lowercase}))
