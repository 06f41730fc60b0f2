"""`fairseq.api` gives what the commands give, as typed results."""

import io
import json
import math
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sacrebleu
from helpers import (
    BILINGUAL,
    COMMANDS,
    ROOT,
    assert_same_weights,
    load_checkpoint,
    read_directory,
    read_lines,
    run_command,
    run_process,
    split_arguments,
    write_lines,
)

from fairseq import api
from fairseq.adaptation.adapt import adapt
from fairseq.cli.parsing import parse_arguments
from fairseq.config.lang_pair import LangPair
from fairseq.errors import TrainingInterrupted, UserError
from fairseq.server.serve import serve
from fairseq.training.trainer import Trainer

DE_EN = {"source_lang": "de", "target_lang": "en"}
TINY_TRAINING = {**DE_EN, "arch": "transformer_tiny", "encoder_layers": 1, "decoder_layers": 1, "max_tokens": 600}


def test_every_command_has_a_function():
    functions = vars(api) | {"adapt": adapt, "serve": serve}
    assert [name for name in COMMANDS if not callable(functions.get(name.removeprefix("adapters ")))] == []


@pytest.mark.parametrize(
    ("command", "arguments", "keywords"),
    [
        ("train", "d --lr 0.001 --adam-betas 0.9,0.98", {"lr": 0.001, "adam_betas": (0.9, 0.98)}),
        ("train", "d --update-freq 2 --no-save", {"update_freq": 2, "no_save": True, "finetune": False, "seed": None}),
        ("train", "d --lang-pairs zh-tw:en,de-en", {"lang_pairs": [LangPair("zh-tw", "en"), "de-en"]}),
        ("train", "d --adapter-families a=de,en b=fa", {"adapter_families": {"a": ["de", "en"], "b": "fa"}}),
        ("train", "d --encoder-adapter-layers 0,2", {"encoder_adapter_layers": [0, 2]}),
        (
            "train",
            """d --eval-bleu --eval-bleu-args '{"beam": 4}'""",
            {"eval_bleu": True, "eval_bleu_args": {"beam": 4}},
        ),
        ("train", "d --ddp-backend legacy_ddp --curriculum 0", {"ddp_backend": "legacy_ddp", "curriculum": 0}),
        ("generate", "d --path a.pt:b.pt --remove-bpe", {"path": ["a.pt", "b.pt"], "remove_bpe": True}),
        ("evaluate", "d --system a a.pt x y --system b b.pt", {"system": {"a": ["a.pt", "x", "y"], "b": "b.pt"}}),
        ("evaluate", "d --system a a.pt", {"system": [("a", "a.pt")]}),
        ("preprocess", "--validpref a,b --hold-out", {"validpref": ["a", "b"], "hold_out": True}),
        ("score", "--ref a --ref b", {"ref": ["a", "b"]}),
        ("score", "--ref a", {"ref": "a"}),
    ],
)
def test_keywords_give_the_config_of_the_command_line(command, arguments, keywords):
    expected = parse_arguments(COMMANDS[command], split_arguments(arguments))
    positional = {"data": "d"} if COMMANDS[command].positional_name else {}
    assert COMMANDS[command].convert_keywords(keywords | positional) == expected


def test_preprocess_writes_the_command_s_files(raw, data, tmp_path):
    prefixes = {f"{split}pref": raw / split for split in ("train", "valid", "test")}
    result = api.preprocess(lang_pairs="de-en,en-de,fa-en,en-fa,de-fa", vocab_size=600, destdir=tmp_path, **prefixes)
    assert read_directory(result.directory) == read_directory(data)
    assert result.dictionary_sizes["de"] == len(read_lines(data / "dict.de.txt")) + 4
    assert set(result.file_names) == {path.stem for path in data.glob("*.bin")}


def test_train_gives_the_command_s_weights_and_scores(data, parent, tmp_path, capsys):
    flags = f"--finetune --finetune-from-model {parent} --lang-pairs de-en --max-update 3 --lr 0.01 --log-format json"
    expected = run_command("train", data, flags, "--save-dir", tmp_path / "command")
    result = api.train(
        data,
        finetune=True,
        finetune_from_model=parent,
        lang_pairs=["de-en"],
        max_update=3,
        lr=0.01,
        save_dir=tmp_path / "api",
    )
    assert_same_weights(result.last_checkpoint, tmp_path / "command/checkpoint_last.pt")
    assert result.best_checkpoint == tmp_path / "api/checkpoint_best.pt"
    assert result.best_score == pytest.approx(min(result.baseline_score, *expected.get_metrics("valid_loss")), abs=1e-3)
    assert result.num_updates == 3
    assert result.stop_reason == "--max-update 3"
    assert capsys.readouterr().out == ""


def test_train_continues_the_command_s_run(data, tmp_path):
    run_command("train", data, BILINGUAL, "--max-update 2 --save-dir", tmp_path)
    assert api.train(data, max_update=3, max_tokens=600, save_dir=tmp_path).num_updates == 3


def test_train_without_saving_reports_no_checkpoint_even_in_another_thread(data, tmp_path):
    with ThreadPoolExecutor() as pool:
        result = pool.submit(api.train, data, max_update=1, no_save=True, save_dir=tmp_path, **TINY_TRAINING).result()
    assert result.best_checkpoint is None
    assert result.last_checkpoint is None
    assert math.isfinite(result.best_score)


def test_signal_saves_and_raises(data, tmp_path, monkeypatch):
    original_update, previous_handler = Trainer.update, signal.getsignal(signal.SIGTERM)

    def update_after_sigterm(*arguments, **keywords):
        os.kill(os.getpid(), signal.SIGTERM)
        return original_update(*arguments, **keywords)

    monkeypatch.setattr(Trainer, "update", update_after_sigterm)
    with pytest.raises(TrainingInterrupted) as raised:
        api.train(data, max_update=50, save_dir=tmp_path, **TINY_TRAINING)
    assert raised.value.signal_number == signal.SIGTERM
    assert load_checkpoint(tmp_path / "checkpoint_last.pt")["fairseq_adapters"]["run"]["num_updates"] == 1
    assert signal.getsignal(signal.SIGTERM) == previous_handler


def test_generate_returns_the_command_s_hypotheses_and_score(data, adapted):
    expected = run_command("generate", data, "--path", adapted, "-s de -t en --nbest 2 --sacrebleu")
    result = api.generate(data, path=adapted, nbest=2, sacrebleu=True, **DE_EN)
    for sentence, expected_lines in zip(result.sentences, expected.get_lines("D").values(), strict=True):
        assert [hypothesis.text for hypothesis in sentence.hypotheses] == [text for _, text in expected_lines]
        assert sentence.hypotheses[0].score / math.log(2) == pytest.approx(float(expected_lines[0][0]))
    texts, references = ([getattr(sentence, name) for sentence in result.sentences] for name in ("text", "reference"))
    assert references == expected.get_texts("T")
    assert result.score.score == pytest.approx(sacrebleu.corpus_bleu(texts, [references]).score)


def test_stream_receives_the_sentences_instead_of_the_result(data, adapted):
    result = api.generate(data, path=adapted, stream=(stream := io.StringIO()), **DE_EN)
    assert result.sentences == []
    assert len(re.findall("^H-", stream.getvalue(), re.MULTILINE)) == 20
    assert stream.getvalue().endswith(f"{result.score.summary}\n")


def test_translate_takes_lines_or_a_file(raw, adapted, tmp_path):
    path = raw / "test.de"
    expected = run_command("translate", "--path", adapted, "-s de -t en --input", path).stdout.splitlines()
    assert [result.text for result in api.translate(iter(read_lines(path)), path=adapted, **DE_EN)] == expected
    assert [
        result.text for result in api.translate(input=path, output=tmp_path / "out", path=adapted, **DE_EN)
    ] == expected
    assert read_lines(tmp_path / "out") == expected
    assert api.translate([], path=adapted, **DE_EN) == []


def test_interactive_returns_the_command_s_hypotheses(raw, adapted):
    path = raw / "test.de"
    expected = run_command("interactive", "--path", adapted, "-s de -t en --input", path).get_texts()
    assert [sentence.text for sentence in api.interactive(read_lines(path), path=adapted, **DE_EN)] == expected


def test_score_matches_sacrebleu(raw, tmp_path):
    references = read_lines(raw / "test.en")
    hypotheses = [line.replace("the", "a") for line in references]
    paths = write_lines(tmp_path / "hypotheses", hypotheses), raw / "test.en"
    result = api.score(sys=paths[0], ref=paths[1], sentence_bleu=True)
    assert result.score == pytest.approx(sacrebleu.corpus_bleu(hypotheses, [references]).score)
    assert result.sentence_scores[0].score == pytest.approx(
        sacrebleu.sentence_bleu(hypotheses[0], references[:1]).score
    )


def test_validate_returns_the_logged_loss_and_writes_the_log_file(data, adapted, tmp_path):
    expected = run_command("validate", data, "--path", adapted, "--log-format json").get_metrics("valid_loss")
    result = api.validate(data, path=adapted, log_file=tmp_path / "log")
    assert [result.metrics["valid"]["loss"]] == pytest.approx(expected, abs=1e-3)
    assert "valid on 'valid' subset" in (tmp_path / "log").read_text(encoding="utf-8")


def test_evaluate_returns_the_content_of_its_files(raw, data, parent, adapted, tmp_path):
    result = api.evaluate(data, system={"parent": parent, "adapted": adapted}, results_path=tmp_path, **DE_EN)
    system = result.systems["adapted"]["de-en"]
    assert system.translations == read_lines(tmp_path / "adapted/de-en.txt")
    assert system.chrf == pytest.approx(sacrebleu.corpus_chrf(system.translations, [read_lines(raw / "test.en")]).score)
    assert result.report["summary"] == json.loads((tmp_path / "results.json").read_bytes())["summary"]
    assert result.tables == (tmp_path / "tables.md").read_text(encoding="utf-8")


def test_export_and_info_describe_the_same_adapters(adapted, tmp_path):
    exported = api.export(adapted, lang=["de"], output=tmp_path / "de.safetensors")
    model, file = api.info(adapted), api.info(exported.path)
    assert exported.adapter_names == ("de",)
    assert file.parent_fingerprint == model.parent_fingerprint
    assert file.adapters == tuple(adapter for adapter in model.adapters if adapter.name == "de")
    assert "de-fa" in model.unseen_directions


def test_installed_command_averages_as_the_function_does(parent, tmp_path):
    inputs = [parent, parent.with_name("checkpoint_best.pt")]
    command = [os.path.join(os.path.dirname(sys.executable), "fairseq-average-checkpoints")]
    run_process([*command, *split_arguments("--inputs", *inputs, "--output", tmp_path / "command.pt")])
    assert_same_weights(
        api.average_checkpoints(inputs=inputs, output=tmp_path / "api.pt").path, tmp_path / "command.pt"
    )


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda data, path: api.train(data, max_toknes=3), r"--max-toknes is not supported.*--max-tokens\?"),
        (lambda data, path: api.train(data, finetune="yes"), "finetune must be True or False"),
        (lambda data, path: api.train(data, lr=-1), "--lr must be at least 0"),
        (lambda data, path: api.train(data, max_epoch=1.5), "max_epoch cannot be 1.5"),
        (lambda data, path: api.train(data, denoise_rate=0.1), "--denoise-rate needs --denoise"),
        (lambda data, path: api.train(data, encoder_layerdrop=0.1), "--encoder-layerdrop: not supported"),
        (lambda data, path: api.train(""), "name the data-bin"),
        (lambda data, path: api.train(None), "name the data-bin"),
        (lambda data, path: api.preprocess("raw"), "takes only keywords"),
        (lambda data, path: api.translate("Ein Hund.", path=path), "lines must be a list of strings"),
        (lambda data, path: api.translate(["Ein Hund.", None], path=path), "sentence 2 is not Unicode text"),
        (lambda data, path: api.translate(["Ein Hund."], input="file", path=path), "either lines or input"),
        (lambda data, path: api.translate(["Ein Hund."], path=path, nbest=2), "--nbest is not supported"),
        (lambda data, path: api.translate(input="absent", path=path), "absent"),
        (lambda data, path: api.generate(data, path=path, stream="out.txt"), "stream must be a file that is open"),
        (lambda data, path: api.score(ref="absent"), "absent"),
        (lambda data, path: api.export(path, output=path, overwrite=True), "this command reads it"),
        (lambda data, path: api.generate(data, path=path, log_file=path), "this command reads it"),
    ],
)
def test_bad_input_raises_user_error(data, parent, call, expected_message):
    with pytest.raises(UserError, match=expected_message):
        call(data, parent)


def test_documented_script_runs(raw, tmp_path, monkeypatch, capsys):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    (tmp_path / "raw").symlink_to(raw)
    monkeypatch.chdir(tmp_path)
    # Fewer epochs and shorter output keep the test quick.
    script = re.sub(r"max_epoch=\d+", "max_epoch=1", script).replace("vocab_size=8000", "vocab_size=600")
    exec(script.replace('api.evaluate("data-bin",', 'api.evaluate("data-bin", max_len_b=5,'))
    assert 0 <= float(capsys.readouterr().out.splitlines()[-1]) <= 100
