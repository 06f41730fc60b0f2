"""TransformerModel: loading, results that match the commands, and argument validation."""

import math
import pickle
import shutil
from contextlib import nullcontext

import pytest
import torch
from helpers import read_lines, run_command
from inference_helpers import DE_EN, generate_de_fa, get_best_scores, parse_flags

from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError
from fairseq.models.transformer import TransformerModel

DE_FA = {"source_lang": "de", "target_lang": "fa"}


@pytest.fixture(scope="module")
def adapted_model(adapted):
    """A model without a default direction."""
    return TransformerModel.from_pretrained(adapted.parent, checkpoint_file=adapted.name)


@pytest.fixture(scope="module")
def parent_model(parent):
    return TransformerModel.from_pretrained(parent, cpu=True, max_len_b=5, **DE_EN)


def test_translate_matches_fairseq_generate(raw, data, adapted, adapted_model):
    lines = read_lines(raw / "test.de")
    expected = generate_de_fa(data, adapted).get_texts()
    assert adapted_model.eval().translate(lines, **DE_FA) == expected
    assert adapted_model.translate(lines[0], **DE_FA) == expected[0]


def test_translate_accepts_empty_input(adapted_model):
    assert adapted_model.translate([], **DE_FA) == []
    assert adapted_model.translate("", **DE_FA) == ""


def test_search_keywords_match_command_flags(raw, data, adapted, adapted_model):
    expected = run_command("generate", data, "--path", adapted, "-s de -t en --beam 2 --lenpen 0.2").get_texts()
    assert adapted_model.translate(read_lines(raw / "test.de"), beam=2, lenpen=0.2, **DE_EN) == expected


def test_encode_generate_decode_matches_fairseq_generate(raw, data, adapted, adapted_model):
    line = read_lines(raw / "test.de")[0]
    hypotheses = adapted_model.generate(adapted_model.encode(line, **DE_FA), **DE_FA)
    assert len(hypotheses) == 5
    assert adapted_model.decode(hypotheses[0]["tokens"], **DE_FA) == generate_de_fa(data, adapted).get_texts()[0]


def test_decode_inverts_encode(raw, adapted_model):
    line = read_lines(raw / "test.de")[0]
    assert adapted_model.decode(adapted_model.encode(line, **DE_FA), **DE_FA) == line


def test_score_matches_score_reference(raw, data, adapted, adapted_model):
    expected = get_best_scores(run_command("generate", data, "--path", adapted, "-s de -t fa --score-reference"))
    results = adapted_model.score(read_lines(raw / "test.de"), read_lines(raw / "test.fa"), **DE_FA)
    base2_scores = [result["score"] / math.log(2) for result in results]
    assert base2_scores == pytest.approx(expected, abs=1e-4)


def test_samples_vary_between_calls_and_are_reproducible_by_seed(adapted):
    def draw_samples():
        model = TransformerModel.from_pretrained(adapted, sampling=True, seed=3, **DE_EN)
        return [model.sample("Der Mann sieht den Hund.") for _ in range(5)]

    samples = draw_samples()
    assert len(set(samples)) > 1
    assert draw_samples() == samples


@pytest.mark.parametrize(
    ("call_method", "expected_message"),
    [
        (lambda model: model.translate("a"), "name the direction"),
        (lambda model: model.translate("a", source_lang="de", target_lang="xx"), "only into de, en, fa"),
        (lambda model: model.translate("a", source_lang="de", bean=2), "no option bean"),
        (lambda model: model.translate("a", source_lang="de", beam=0), "at least 1"),
        (lambda model: model.translate(["a", "a " * 2000], source_lang="de"), "line 2"),
        (lambda model: model.translate(["a", None], source_lang="de"), "sentence 2 is not Unicode text"),
        (lambda model: model.translate("a\udc80", source_lang="de"), "sentence 1 is not Unicode text"),
        (lambda model: model.to(torch.int16), "not torch.int16"),
        (lambda model: model.score(["a"], [], source_lang="de"), "as many translations"),
        (lambda model: model.decode(torch.tensor([10**6]), source_lang="de"), "ids, from 0"),
    ],
)
def test_invalid_arguments_raise_value_error(adapted_model, call_method, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        call_method(adapted_model)


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"sampling": "false"}, "sampling must be True or False, not 'false'"),
        ({"beam": True}, "beam must be an integer"),
        ({"beam": 2.5}, "beam cannot be 2.5"),
        ({"lenpen": [1]}, "lenpen must be a number"),
        ({"domain": 1}, "domain must be a string"),
        ({"nbest": 2}, "nbest would have no effect"),
        ({"print_alignment": True, "int8": True}, "print_alignment, int8 would have no effect"),
        ({"num_beams": 2, "max_length": 9}, "no option num_beams, max_length"),
    ],
)
def test_invalid_keywords_raise_user_error(parent_model, keywords, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parent_model.translate("Der Hund.", **keywords)


def test_methods_accept_only_keywords_that_affect_them(parent_model):
    tokens = parent_model.encode("Der Hund.", lang_pairs=[LangPair("de", "en")])
    assert len(parent_model.generate(tokens, beam="3", nbest=2, sampling=False)) == 2
    with pytest.raises(UserError, match="temperature would have no effect"):
        parent_model.score("Der Hund.", "The dog.", temperature=2)
    with pytest.raises(UserError, match="split_sentences would have no effect"):
        parent_model.generate(tokens, split_sentences=True)


class InProcessReplicas:
    """A fake replica pool: it loads separate models and pickles the work function, but starts no processes."""

    def __init__(self, load_models, devices):
        self.models = load_models(devices[0])
        self.count = len(devices)

    def reserve(self):
        return nullcontext([lambda function: pickle.loads(pickle.dumps(function))(self.models)])


def test_half_precision_propagates_to_replicas(raw, parent, monkeypatch):
    monkeypatch.setattr("fairseq.inference.engine.Replicas", InProcessReplicas)
    sources = read_lines(raw / "test.de")[:4]
    targets = read_lines(raw / "test.en")[:4]
    keywords = {"cpu": True, "backend": "reference", **DE_EN}
    single_model = TransformerModel.from_pretrained(parent, distributed_world_size=1, **keywords)
    replicated_model = TransformerModel.from_pretrained(parent, distributed_world_size=2, **keywords)

    def compute_scores(model):
        return torch.cat([result["positional_scores"] for result in model.score(sources, targets)])

    float32_scores = compute_scores(single_model)
    half_scores = compute_scores(single_model.half())
    replica_scores = compute_scores(replicated_model.half().cpu())
    assert (replica_scores - half_scores).abs().max() < (replica_scores - float32_scores).abs().max() / 4
    with pytest.raises(UserError, match=r"2 replicas .* cannot move to cuda"):
        replicated_model.cuda()


def test_directory_resolves_to_its_best_checkpoint(parent, adapted, tmp_path):
    shutil.copy(adapted, tmp_path / "checkpoint_best.pt")
    assert TransformerModel.from_pretrained(tmp_path)._engine.task.adapters.entries

    shutil.copy(parent, tmp_path / "checkpoint_last.pt")
    assert run_command("adapters", "info", tmp_path).stdout == run_command("adapters", "info", adapted).stdout
    assert parse_flags("translate", f"--path {tmp_path}")["path"] == str(tmp_path / "checkpoint_best.pt")


def test_ambiguous_or_missing_checkpoint_is_rejected(parent, adapted, tmp_path):
    shutil.copy(adapted, tmp_path / "best.pt")
    shutil.copy(parent, tmp_path / "last.pt")
    with pytest.raises(UserError, match=r"name one of best\.pt, last\.pt"):
        TransformerModel.from_pretrained(tmp_path)
    with pytest.raises(UserError, match="no checkpoint file"):
        TransformerModel.from_pretrained(tmp_path / "best.pt", checkpoint_file="last.pt")
