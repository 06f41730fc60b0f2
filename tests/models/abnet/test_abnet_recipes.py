"""End-to-end AB-Net workflows: the original implementation's command lines, and the example script."""

import shutil

from abnet_support import PAIR, get_bert_flags
from helpers import ROOT, get_error_message, read_lines, run_command, run_process, write_lines

from fairseq.data.data_bin import DataBin


def test_original_implementation_command_lines_are_supported(berts, tmp_path):
    task_flag = "--task bert_xymasked_wp_seq2seq"
    pipeline = DataBin.open(berts / "bin").pipeline
    for language in PAIR.languages:
        write_lines(tmp_path / f"text.{language}", pipeline.encode(read_lines(berts / f"train.{language}"), language))
        symbols = read_lines(berts / language / "vocab.txt")
        write_lines(tmp_path / f"count-{language}.txt", [f"{symbol} 1" for symbol in symbols])

    dictionary_flags = f"--srcdict {tmp_path}/count-de.txt --tgtdict {tmp_path}/count-en.txt"
    corpus_flags = f"--trainpref {tmp_path}/text --validpref {tmp_path}/text --testpref {tmp_path}/text --workers 20"
    preprocess_flags = f"{task_flag} --source-lang de --target-lang en {dictionary_flags} {corpus_flags}"
    run_command("preprocess", preprocess_flags, "--destdir", tmp_path / "bin")
    assert (tmp_path / "bin/train.de-en.en.bin").read_bytes() == (berts / "bin/train.de-en.en.bin").read_bytes()
    retokenizing_flags = f"-s de -t en {get_bert_flags(berts)} {corpus_flags} --destdir {tmp_path}/retokenized"
    assert "already split" in get_error_message("preprocess", retokenizing_flags)

    training_flags = f"""{tmp_path}/bin {task_flag} -s de -t en -a transformer_nat_ymask_bert_two_adapter_deep_small --optimizer adam --adam-betas '(0.9,0.98)'
        --criterion label_smoothed_length_cross_entropy --label-smoothing 0.1 --clip-norm 0.0 --lr-scheduler inverse_sqrt --lr 0.0005
        --warmup-updates 4000 --warmup-init-lr 1e-07 --min-lr 1e-09 --weight-decay 0.0 --max-tokens 2000 --update-freq 2 --max-update 2
        --left-pad-source False --adapter-dimension 512 --use-adapter-bert --top-layer-adapter 3 --word_mask 0.1 --finetune-bert"""
    run_command("train", training_flags, get_bert_flags(berts), "--fp32 --save-dir", tmp_path)
    run_command("average_checkpoints", f"--inputs {tmp_path} --num-epoch-checkpoints 2 --output {tmp_path}/mean.pt")

    search_flags = f"""--path {tmp_path}/mean.pt --decode_use_adapter --mask_pred_iter 10 --left-pad-source False
        --batch-size 32 --beam 4 --lenpen 1.1 --remove-bpe wordpiece --max-len-b 20"""
    result = run_command("generate", f"{tmp_path}/bin {task_flag} --bert-model-name {berts}/de", search_flags)
    printed_references = [lines[0][0] for lines in result.get_lines("T").values()]
    assert printed_references == [line.lower() for line in read_lines(berts / "train.en")]
    assert not any(" ##" in text for text in result.get_texts("H"))
    translations = run_command("translate", "--input", berts / "train.de", search_flags).stdout.splitlines()
    assert translations == result.get_texts()


def test_example_script_reports_bleu_and_chrf(berts, tmp_path):
    for split in ("train", "valid", "test"):
        for language in PAIR.languages:
            shutil.copy(berts / f"valid.{language}", tmp_path / f"{split}.de-en.{language}")
    arguments = ["bash", ROOT / "examples/adapters/abnet.sh", tmp_path, tmp_path / "out", "--fp32", "--max-epoch", "3"]
    environment = {"SOURCE_BERT": str(berts / "de"), "TARGET_BERT": str(berts / "en"), "AVERAGED": "2"}
    result = run_process(arguments, env=environment)
    assert result.last_line.startswith("at most 10 passes: BLEU = ")
    assert "chrF2 = " in result.last_line
