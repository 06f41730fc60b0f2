"""The benchmark's Transformers and CTranslate2 conversions translate like the original model."""

import pytest
import sacrebleu
from helpers import BILINGUAL, read_lines, run_command

from fairseq.config.lang_pair import LangPair
from fairseq.models.transformer import TransformerModel


def test_converted_models_match_the_original_translations(data, tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    from scripts.benchmark import peer_ctranslate2, peer_transformers

    flags = "--share-decoder-input-output-embed --dropout 0 --max-epoch 40 --disable-validation --no-epoch-checkpoints"
    run_command("train", data, BILINGUAL, flags, "--save-dir", tmp_path)
    checkpoint_path = tmp_path / "checkpoint_last.pt"
    lines = read_lines(data / "test.de-en.de.txt")
    model = TransformerModel.from_pretrained(checkpoint_path)
    expected = model.translate(lines)
    assert len(set(expected)) > 15

    transformers_translations = peer_transformers.create_translator(checkpoint_path, 8)(lines)
    assert sacrebleu.corpus_chrf(transformers_translations, [expected]).score > 90

    peer_ctranslate2.convert_with_shortlist(checkpoint_path, data, tmp_path / "peer")
    direction = model._engine.get_direction(LangPair("de", "en"))
    sources = [line.split() for line in direction.tokenize(lines)]
    results = ctranslate2.Translator(str(tmp_path / "peer")).translate_batch(sources, beam_size=5, use_vmap=True)
    ctranslate2_translations = [direction.detokenize(" ".join(result.hypotheses[0]), "en", None) for result in results]
    assert sacrebleu.corpus_chrf(ctranslate2_translations, [expected]).score > 85
