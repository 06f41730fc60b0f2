"""A translation does not depend on the other sentences of its batch or shard."""

from dataclasses import replace

import pytest
from helpers import assert_same_hypotheses, read_lines, run_command
from inference_helpers import DE_EN, train_domain_adapters

from fairseq.config.inference import SearchConfig
from fairseq.config.lang_pair import LangPair
from fairseq.inference.engine import GenerationRequest
from fairseq.models.transformer import TransformerModel


@pytest.mark.parametrize(
    "search_flags",
    ["--beam 4 --nbest 2 --max-len-a 0.8 --max-len-b 1", "--sampling --sampling-topp 0.9 --beam 2 --nbest 2"],
)
def test_hypotheses_are_independent_of_batch_size_and_sharding(data, adapted, tmp_path, search_flags):
    flags = f"{data} --path {adapted} -s de -t en {search_flags}"
    expected = run_command("generate", flags)
    assert_same_hypotheses(run_command("generate", flags, "--batch-size 1"), expected, tolerance=2e-4)

    for shard_id in range(3):
        result = run_command("generate", flags, f"--num-shards 3 --shard-id {shard_id} --results-path", tmp_path)
        assert result.stdout == ""
    merged_output = "".join(path.read_text() for path in tmp_path.glob("generate-test.?.txt"))
    assert replace(expected, stdout=merged_output).get_texts() == expected.get_texts()


@pytest.mark.parametrize("adapter_flags", ["--adapter-latent-size 8", "--lora-rank 4"])
def test_mixed_batch_applies_domain_adapters_per_row(raw, data, parent, tmp_path, adapter_flags):
    for seed, domain in enumerate(("news", "law")):
        train_domain_adapters(data, parent, tmp_path, domain, f"{adapter_flags} --seed {seed}")
    adapter_paths = list(tmp_path.glob("*.safetensors"))
    model = TransformerModel.from_pretrained(parent, adapters=adapter_paths, beam=2, max_len_b=20, **DE_EN)
    lines = read_lines(raw / "test.de")[:9]
    domains = ["news", "law", "none"] * 3
    expected = [model.translate(line, domain=domain) for line, domain in zip(lines, domains, strict=True)]
    assert model.translate(lines, domain=domains) == expected
    assert model.translate(lines, domain="news") != expected

    engine = model._engine
    search = SearchConfig(beam=2, max_len_b=20)
    directions = [engine.get_direction(LangPair("de", "en"), domain) for domain in domains[:3]]
    source = model.encode(lines[0], domain="none").numpy()
    expected_scores = []
    for direction in directions:
        [hypotheses] = engine.generate([GenerationRequest(direction, source, search)])
        expected_scores.append(hypotheses[0].score)
    batch_results = engine.generate([GenerationRequest(direction, source, search) for direction in directions])
    assert [hypotheses[0].score for hypotheses in batch_results] == pytest.approx(expected_scores, abs=1e-4)
    assert len(set(expected_scores)) == 3
