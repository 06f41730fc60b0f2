"""Formatting hypotheses as upstream's C-, H-, D-, P-, E- and A- lines."""

import math

import numpy as np

from fairseq.inference.constrained_sentence import ConstrainedSentence
from fairseq.inference.encoded_sentence import EncodedSentence
from fairseq.inference.renderer import Renderer


def format_hypothesis_lines(renderer: Renderer, sentence: EncodedSentence) -> list[str]:
    """Return the lines of all hypotheses of `sentence`. Scores are in base 2."""
    index, direction, alignment_kind = sentence.index, renderer.direction, renderer.config.print_alignment
    lines = []
    if isinstance(sentence, ConstrainedSentence):
        for (phrase,) in sentence.constraints.phrases:
            lines.append(f"C-{index}\t{renderer.remove_bpe(direction.target_dictionary.decode(np.array(phrase)))}")
    for hypothesis in sentence.hypotheses:
        subwords, score = renderer.render_subwords(hypothesis, sentence.source_subwords), hypothesis.score / math.log(2)
        token_scores = " ".join(f"{bits:.4f}" for bits in (hypothesis.token_scores / math.log(2)).tolist())
        lines += [
            f"H-{index}\t{score}\t{renderer.remove_bpe(subwords)}",
            f"D-{index}\t{score}\t{renderer.detokenize(subwords)}",
            f"P-{index}\t{token_scores}",
        ]
        for iteration, tokens in enumerate(hypothesis.iteration_history):
            lines.append(f"E-{index}_{iteration}\t{renderer.remove_bpe(direction.target_dictionary.decode(tokens))}")
        if alignment_kind and hypothesis.attention is not None:
            is_word = sentence.source != direction.source_dictionary.specials.eos
            lines.append(f"A-{index}\t{_format_alignment(hypothesis.attention, is_word, alignment_kind)}")
    return lines


def _format_alignment(attention: np.ndarray, is_word: np.ndarray, kind: str) -> str:
    if kind == "soft":
        return " ".join(",".join(f"{weight:.6f}" for weight in row) for row in attention.tolist())
    weights = attention[:-1, is_word]  # </s> is aligned on neither side
    if not weights.size:
        return ""
    return " ".join(f"{source_index}-{target_index}" for target_index, source_index in enumerate(weights.argmax(1)))
