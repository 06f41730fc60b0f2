"""Plug-in adapter types and --lora-alpha, through the commands and on every back end."""

import json
from collections import Counter
from functools import partial

import pytest
import torch
from adapter_helpers import (
    create_mixed_inputs,
    export_checkpoint,
    run_generate,
    translate_as_batch,
    translate_individually,
)
from helpers import (
    OPTIMIZER,
    ROOT,
    assert_same_hypotheses,
    assert_same_weights,
    get_error_message,
    get_installed_command,
    load_checkpoint,
    load_weights,
    read_lines,
    run_command,
    run_process,
    write_lines,
)
from safetensors import safe_open

from fairseq.checkpoints import adapter_file, checkpoint
from fairseq.models.transformer import TransformerModel
from fairseq.modules import plugins

EXAMPLE = ROOT / "examples/adapters/gated_adapter.py"
USER_DIR = f"--user-dir {EXAMPLE}"
TYPE_FLAGS = {
    "gated": f"{USER_DIR} --adapter-type gated --adapter-latent-size 16",
    "lora": f"{USER_DIR} --lora-rank 4 --lora-alpha 10.5",
}
FINETUNE = f"{OPTIMIZER} --finetune --no-epoch-checkpoints --disable-validation --distributed-world-size 1"
DETERMINISTIC = "--dropout 0 --adam-eps 1e-4 --warmup-updates 0 --lr 0.003 --batch-size 2 --log-interval 1"
REFERENCE = "--backend reference --cpu --fp32"
LAST = "checkpoint_last.pt"
parametrize_type = pytest.mark.parametrize("type_name", TYPE_FLAGS)


@pytest.fixture(scope="module")
def finetune_flags(data, parent):
    return f"{data} {FINETUNE} --finetune-from-model {parent}"


@pytest.fixture(scope="module")
def get_trained(finetune_flags, cache_directory):
    """Return a function from a key of TYPE_FLAGS to a checkpoint with such adapters."""

    def get_checkpoint(type_name):
        # A high learning rate makes the adapters' effect much larger than the rounding error of --int8.
        flags = f"{finetune_flags} {TYPE_FLAGS[type_name]} --lr 0.03 --warmup-updates 0 --max-update 16 --save-dir"
        return cache_directory(f"adapter-type-{type_name}", partial(run_command, "train", flags)) / LAST

    return get_checkpoint


def assert_close_weights(first_path, second_path):
    torch.testing.assert_close(load_weights(first_path), load_weights(second_path), atol=5e-4, rtol=0)


def write_plugin(directory, constructor="pass", result="x * self.gain", name=None):
    """Return the flags for a module that registers one adapter type, by default under a unique name."""
    name = name or directory.name
    source = f"""
import torch
from fairseq.modules.plugins import register_adapter

@register_adapter("{name}")
class Adapter(torch.nn.Module):
    def __init__(self, width, size):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(width))
        {constructor}

    def forward(self, x):
        return {result}
"""
    return f"--user-dir {write_lines(directory / 'plugin.py', [source])} --adapter-type {name}"


@parametrize_type
@pytest.mark.parametrize("backend_flags", ["--backend cpu --cpu", "--backend cuda"])
def test_training_matches_the_reference_backend(finetune_flags, tmp_path, type_name, backend_flags):
    flags = f"{finetune_flags} {TYPE_FLAGS[type_name]} {DETERMINISTIC} --lang-pairs de-en --max-update 3"
    expected = run_command("train", flags, REFERENCE, "--save-dir", tmp_path / "expected")
    actual = run_command("train", flags, backend_flags, "--fp32 --save-dir", tmp_path / "actual")
    for key in ("loss", "gnorm"):
        assert len(actual.get_metrics(key)) == 3
        assert actual.get_metrics(key) == pytest.approx(expected.get_metrics(key), abs=0.003), key
    assert_close_weights(tmp_path / "actual" / LAST, tmp_path / "expected" / LAST)


@parametrize_type
def test_resumed_run_is_bit_identical(finetune_flags, tmp_path, type_name):
    flags = f"{finetune_flags} {TYPE_FLAGS[type_name]} --bf16 --checkpoint-activations --domain news --dropout 0.1"
    if type_name == "gated":
        flags += " --adapter-dropout 0.3"
    run_command("train", flags, "--max-update 6 --save-dir", tmp_path / "whole")
    for max_update in (3, 6):
        run_command("train", flags, f"--max-update {max_update} --save-dir", tmp_path / "resumed")
    assert_same_weights(tmp_path / "whole" / LAST, tmp_path / "resumed" / LAST)
    weights = load_weights(tmp_path / "whole" / LAST)
    zero_initialized = [tensor for key, tensor in weights.items() if key.endswith((".up", ".up.weight"))]
    assert zero_initialized
    assert all(tensor.any() for tensor in zero_initialized)


def test_cuda_activation_checkpointing_keeps_the_gradients_under_adapter_dropout(finetune_flags, tmp_path):
    flags = f"{finetune_flags} {TYPE_FLAGS['gated']} {DETERMINISTIC} --lang-pairs de-en --max-update 2"
    flags += " --backend cuda --fp32 --adapter-dropout 0.3"
    run_command("train", flags, "--save-dir", tmp_path / "expected")
    run_command("train", flags, "--checkpoint-activations --save-dir", tmp_path / "actual")
    assert_close_weights(tmp_path / "actual" / LAST, tmp_path / "expected" / LAST)


def test_two_workers_match_gradient_accumulation(finetune_flags, tmp_path):
    flags = f"{finetune_flags} {TYPE_FLAGS['gated']} {DETERMINISTIC} {REFERENCE} --lang-pairs de-en --max-update 3"
    run_command("train", flags, "--update-freq 2 --save-dir", tmp_path / "one")
    run_process(get_installed_command("train", flags, "--distributed-world-size 2 --save-dir", tmp_path / "two"))
    assert_close_weights(tmp_path / "one" / LAST, tmp_path / "two" / LAST)


@parametrize_type
def test_search_matches_the_reference_backend(data, get_trained, type_name):
    generate = partial(run_generate, data, get_trained(type_name), "de-en", USER_DIR)
    expected = generate(REFERENCE)
    assert_same_hypotheses(generate("--backend cpu --cpu --fp32"), expected)
    assert_same_hypotheses(generate("--backend cuda --fp32 --num-shards 10"), generate(REFERENCE, "--num-shards 10"))


@parametrize_type
def test_int8_applies_the_adapters(data, parent, get_trained, type_name):
    def compute_token_scores(path, flags):
        """With the references as prefixes, every model searches over the same first tokens."""
        lines = run_generate(data, path, "de-en", USER_DIR, "--prefix-size 5", flags).get_lines("P")
        return torch.tensor([list(map(float, lines[index][0][0].split()[:4])) for index in sorted(lines)])

    expected = compute_token_scores(get_trained(type_name), REFERENCE)
    int8_error = (compute_token_scores(get_trained(type_name), "--cpu --int8") - expected).abs().mean()
    assert int8_error < (compute_token_scores(parent, REFERENCE) - expected).abs().mean() / 3


@pytest.mark.parametrize(("backend", "stride"), [("cpu", 1), ("cuda", 3)])
def test_batch_mixes_plugins_and_bottlenecks(raw, data, parent, cache_directory, backend, stride):
    def train_both_types(directory):
        flags = f"{data} {FINETUNE} {USER_DIR} --max-update 8 --finetune-from-model"
        run_command("train", flags, parent, "--adapter-type gated --lang-pairs de-en --save-dir", directory / "first")
        run_command("train", flags, directory / "first" / LAST, "--save-dir", directory / "second")

    path = cache_directory("adapter-type-mixed", train_both_types) / "second" / LAST
    inputs = sorted(create_mixed_inputs(raw, [("de", "en"), ("en", "de"), ("en", "fa")]))[::stride]
    load = partial(TransformerModel.from_pretrained, path, user_dir=EXAMPLE, beam=2, max_len_b=8, fp32=True)
    expected = translate_individually(load(backend="reference", cpu=True), inputs)
    assert translate_as_batch(load(backend=backend, cpu=backend == "cpu"), inputs) == expected


@pytest.mark.parametrize("target_languages", [["de", "de"], ["de", "fa"]], ids=["single", "mixed"])
def test_cpu_replay_calls_a_plugin_that_returns_its_input(raw, get_trained, monkeypatch, target_languages):
    load = partial(TransformerModel.from_pretrained, get_trained("gated"), user_dir=EXAMPLE, cpu=True, fp32=True)
    row_counts = Counter()
    for backend in ("reference", "cpu"):
        model = load(backend=backend, beam=1, min_len=6, max_len_b=6)

        def count_rows(_module, x, backend=backend):
            row_counts[backend] += len(x)
            return x

        with monkeypatch.context() as patch:
            patch.setattr(plugins._PLUGIN_CLASSES["gated"], "forward", count_rows)
            model.translate(read_lines(raw / "test.en")[:2], source_lang="en", target_lang=target_languages)
    assert row_counts["cpu"] == row_counts["reference"] > 12


@pytest.mark.parametrize(("type_name", "description"), [("gated", "type gated"), ("lora", "LoRA alpha 10.5")])
def test_exports_and_averages_keep_the_type(data, parent, get_trained, tmp_path, monkeypatch, type_name, description):
    trained = get_trained(type_name)
    file_path = export_checkpoint(trained, tmp_path / "adapters.safetensors", USER_DIR)
    model_path, average_path = export_checkpoint(trained, tmp_path / "model.pt", USER_DIR), tmp_path / "average.pt"
    run_command("average_checkpoints", "--inputs", trained, model_path, "--output", average_path)
    expected = run_generate(data, trained, "de-en", USER_DIR)
    for path, *flags in [(model_path,), (average_path,), (parent, "--adapters", file_path)]:
        assert_same_hypotheses(run_generate(data, path, "de-en", USER_DIR, *flags), expected, tolerance=0)
    for path in (trained, file_path):
        assert f"  de: language; {description}; " in run_command("adapters", "info", path, USER_DIR).stdout

    for path in (trained, model_path, average_path):
        assert load_checkpoint(path)["fairseq_adapters"]["format_version"] == 4
    with safe_open(file_path, "pt") as file:
        assert json.loads(file.metadata()["fairseq_adapters"])["format_version"] == 3
    monkeypatch.setattr(checkpoint, "FORMAT_VERSION", 3)
    monkeypatch.setattr(adapter_file, "FORMAT_VERSION", 2)
    for path in (trained, file_path):
        assert "needs a newer" in get_error_message("adapters", "info", path)


def test_alpha_equal_to_the_rank_is_the_default(finetune_flags, get_trained, tmp_path):
    flags = f"{finetune_flags} --lora-rank 4 --max-update 8 --save-dir"
    run_command("train", flags, tmp_path / "default")
    run_command("train", flags, tmp_path / "explicit", "--lora-alpha 4")
    assert_same_weights(tmp_path / "default" / LAST, tmp_path / "explicit" / LAST)
    assert load_checkpoint(tmp_path / "explicit" / LAST)["fairseq_adapters"]["format_version"] == 3
    inputs = tmp_path / "default" / LAST, get_trained("lora")
    assert "differ" in get_error_message("average_checkpoints", "--inputs", *inputs, "--output", tmp_path / "mean.pt")


def test_unregistered_or_changed_type_is_refused(data, parent, get_trained, tmp_path, monkeypatch):
    trained = get_trained("gated")
    file_path = export_checkpoint(trained, tmp_path / "adapters.safetensors", USER_DIR)
    monkeypatch.setattr(plugins, "_PLUGIN_CLASSES", {})
    model_flags = [f"{data} -s de -t en --path {trained}", f"{data} -s de -t en --path {parent} --adapters {file_path}"]
    for flags in model_flags:
        message = get_error_message("generate", flags)
        assert "adapter type gated is not registered" in message
        assert "--user-dir" in message
    assert "type gated" in run_command("adapters", "info", file_path).stdout
    write_plugin(tmp_path, name="gated")
    for flags in model_flags:
        message = get_error_message("generate", flags, "--user-dir", tmp_path / "plugin.py")
        assert "gated does not match the stored tensors" in message


def test_parameter_with_a_legacy_name_survives_resuming(finetune_flags, tmp_path):
    constructor = "self.in_proj_weight = torch.nn.Parameter(torch.zeros(width, width))"
    flags = f"{finetune_flags} {write_plugin(tmp_path, constructor, 'x * self.gain + x @ self.in_proj_weight')}"
    run_command("train", flags, "--max-update 6 --save-dir", tmp_path / "whole")
    for max_update in (3, 6):
        run_command("train", flags, f"--max-update {max_update} --save-dir", tmp_path / "resumed")
    assert_same_weights(tmp_path / "whole" / LAST, tmp_path / "resumed" / LAST)


@pytest.mark.parametrize(
    ("plugin", "expected"),
    [
        ({"name": "lora"}, "line 5: the adapter type lora is already registered"),
        ({"name": "a.b"}, "cannot be a name"),
        ({"constructor": "x ="}, "SyntaxError"),
        ({"constructor": "import absent_module"}, "fails with width 32 and size 64: ModuleNotFoundError"),
        ({"constructor": "self.norm = torch.nn.BatchNorm1d(width)"}, "has the buffer norm.running_mean"),
        ({"constructor": "self.mask = torch.ones(width)"}, "has the buffer mask"),
        ({"constructor": "del self.gain"}, "has no parameters"),
        ({"constructor": "self.gain.requires_grad_(False)"}, "gain, which must be float32 with requires_grad=True"),
        ({"constructor": "self.gain.data = torch.ones(())"}, "gain of shape []"),
        ({"result": "x[:, :2]"}, "[3, 32] torch.float32, not [3, 2] torch.float32"),
        ({"result": "x, x"}, "not a tuple"),
        ({"result": "x.mul_(2)"}, "modifies its input"),
        ({"result": "torch.nn.functional.dropout(x)"}, "draws random numbers"),
    ],
)
def test_invalid_plugin_is_refused(finetune_flags, tmp_path, plugin, expected):
    assert expected in get_error_message("train", finetune_flags, write_plugin(tmp_path, **plugin), "--no-save")


def test_duplicate_type_name_is_refused(finetune_flags, tmp_path):
    flags = f"{finetune_flags} --max-update 1 --no-save"
    run_command("train", flags, write_plugin(tmp_path / "first", name="duplicate"))
    message = get_error_message("train", flags, write_plugin(tmp_path / "second", name="duplicate"))
    assert "the adapter type duplicate is already registered" in message


@pytest.mark.parametrize(
    ("type_name", "flags", "expected"),
    [
        (
            "gated",
            "--adapter-type bottleneck",
            "--adapter-type is bottleneck, but the checkpoint's adapters have gated",
        ),
        ("gated", "--adapter-latent-size 8", "--adapter-latent-size is 8, but the checkpoint's adapters have 16"),
        ("gated", "--adapter-type gated --lora-rank 4", "does not go with --lora-rank"),
        ("gated", "--adapter-type absent", "absent is not registered"),
        ("lora", "--adapter-type gated", "but the checkpoint's adapters have lora"),
        ("lora", "--adapter-type lora", "needs --lora-rank"),
        ("lora", "--lora-rank 4 --lora-alpha 4", "--lora-alpha is 4.0, but the checkpoint's adapters have 10.5"),
        ("lora", "--lora-alpha 8", "--lora-alpha needs --lora-rank"),
        ("lora", "--lora-rank 4 --lora-alpha 0", "must be greater than 0"),
    ],
)
def test_contradictory_flags_are_refused(data, get_trained, type_name, flags, expected):
    arguments = data, FINETUNE, USER_DIR, flags, "--no-save --finetune-from-model", get_trained(type_name)
    assert expected in get_error_message("train", *arguments)


@pytest.mark.parametrize("flag", ["--adapter-type gated", "--lora-alpha 8"])
def test_type_flags_need_finetune(data, parent, flag):
    message = get_error_message("train", data, flag, "--max-tokens 600 --no-save --finetune-from-model", parent)
    assert f"{flag.split()[0]} needs --finetune" in message
