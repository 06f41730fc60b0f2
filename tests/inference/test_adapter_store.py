"""`adapter_dir`: each sentence gets what `--adapters FILE` gives it, whatever happens to the other files."""

import gc
import shutil
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from adapter_helpers import export_checkpoint
from helpers import OPTIMIZER, ROOT, run_command, truncate_file, write_lines
from library_helpers import save_random_peft_adapter

from fairseq.checkpoints.adapter_file import AdapterFile
from fairseq.config.adapter_store import AdapterStoreConfig
from fairseq.config.inference import OutputConfig, SearchConfig, SentenceSplittingConfig
from fairseq.config.lang_pair import LangPair
from fairseq.errors import UserError
from fairseq.inference import adapter_store
from fairseq.inference.adapter_store import AdapterLoadError, AdapterStore, UnknownAdapterError
from fairseq.inference.engine import GenerationRequest
from fairseq.inference.scheduler import Scheduler
from fairseq.inference.translation_requests import TranslationRequest
from fairseq.inference.translator import Translator
from fairseq.models.transformer import TransformerModel

PAIR = LangPair("de", "en")
SEARCH = {"beam": 2, "max_len_b": 10}
KEYWORDS = {"source_lang": "de", "target_lang": "en", **SEARCH}
PLUGIN = ROOT / "examples/adapters/gated_adapter.py"
# Their adapters have the same names: de and en, or domain:law.
TRAINING_FLAGS = {
    "bottleneck": "--adapter-latent-size 16",
    "lora": "--lora-rank 4 --lora-alpha 8",
    "wide lora": "--lora-rank 24 --domain law --encoder-adapter-layers none",
}
NAMES = [*TRAINING_FLAGS, "stacked", "other lora", "plug-in"]


def perturb_file(path, output_path, seed, key_part=""):
    """Add enough noise to change the translations."""
    file, generator = AdapterFile.load(path), torch.Generator().manual_seed(seed)
    tensors = {
        key: tensor + 0.12 * torch.randn(tensor.shape, generator=generator) * (key_part in key)
        for key, tensor in file.tensors.items()
    }
    replace(file, tensors=tensors).save(output_path)


@pytest.fixture(scope="session")
def client_directory(data, parent, cache_directory):
    def write_files(directory):
        def train_file(name, base, flags, key_part=""):
            checkpoint = directory / ".runs" / name / "checkpoint_last.pt"
            common_flags = f"{OPTIMIZER} --finetune --lang-pairs de-en --max-update 1 --disable-validation"
            run_command(
                "train", data, common_flags, "--finetune-from-model", base, "--save-dir", checkpoint.parent, flags
            )
            path = export_checkpoint(checkpoint, checkpoint.with_suffix(".safetensors"))
            perturb_file(path, directory / f"{name}.safetensors", 0, key_part)
            return checkpoint

        checkpoints = {name: train_file(name, parent, flags) for name, flags in TRAINING_FLAGS.items()}
        train_file("stacked", checkpoints["bottleneck"], "--domain law --lora-rank 8", key_part="domain:law")
        train_file("plug-in", parent, f"--user-dir {PLUGIN} --adapter-type gated --adapter-latent-size 8")
        perturb_file(directory / "lora.safetensors", directory / "other lora.safetensors", 1)

    return cache_directory("client-adapters", write_files)


@pytest.fixture(scope="module")
def sentences(german_sentences):
    return german_sentences[:3]


@pytest.fixture(scope="module")
def translate_alone(parent, client_directory, sentences, tmp_path_factory):
    """Return a function from a name to the output of fairseq-translate with only that file."""
    input_path, outputs = write_lines(tmp_path_factory.mktemp("alone") / "input", sentences), {}

    def translate_with_file(name, precision="fp32"):
        if (name, precision) not in outputs:
            adapter_flags = ["--adapters", client_directory / f"{name}.safetensors"] if name else []
            search_flags = f"-s de -t en --beam 2 --max-len-b 10 --user-dir {PLUGIN} --cpu --{precision} --input"
            result = run_command("translate", search_flags, input_path, "--path", parent, *adapter_flags)
            outputs[name, precision] = result.stdout.splitlines()
        return outputs[name, precision]

    return translate_with_file


@pytest.fixture(scope="module")
def engine(parent):
    return TransformerModel.from_pretrained(parent, cpu=True, fp32=True)._engine


@pytest.fixture
def install_file(client_directory, tmp_path):
    return lambda source, name: shutil.copyfile(
        client_directory / f"{source}.safetensors", tmp_path / f"{name}.safetensors"
    )


def create_store(engine, directory, **limits):
    return AdapterStore(engine, AdapterStoreConfig(adapter_dir=directory, **limits))


def translate_directions(engine, directions, sentences):
    translator = Translator(engine, OutputConfig(), "text", SentenceSplittingConfig())
    search = engine.resolve_search(SearchConfig.from_values(SEARCH))
    requests = [TranslationRequest(text, direction, search) for direction in directions for text in sentences]
    return [result.text for result in translator.translate(requests)]


def translate_with_store(engine, store, name, sentences):
    return translate_directions(engine, [store.get_adapter(name).get_direction(PAIR)], sentences)


@pytest.mark.parametrize(
    "options",
    [{"backend": "reference"}, {}, {"batch_size": 5}, {"int8": True}, {"distributed_world_size": 2}],
    ids=["reference", "cpu", "joining", "int8", "replicas"],
)
def test_a_mixed_batch_gives_what_each_file_gives_alone(parent, client_directory, sentences, translate_alone, options):
    names, precision = [None, *NAMES], "int8" if "int8" in options else "fp32"
    expected = {name: translate_alone(name, precision) for name in names}
    assert len(set(map(tuple, expected.values()))) == len(names), "the adapters must be distinguishable"
    keywords = KEYWORDS | options | {precision: True, "cpu": True, "user_dir": PLUGIN}
    model = TransformerModel.from_pretrained(parent, adapter_dir=client_directory, **keywords)
    cases = [(index, name) for index in range(len(sentences)) for name in names]
    actual = model.translate([sentences[index] for index, _ in cases], adapter=[name for _, name in cases])
    assert actual == [expected[name][index] for index, name in cases]


def test_device_search_gives_the_scores_of_merged_files(parent, client_directory):
    """Triton's interpreter is slow, so the search is short."""
    names, search = ["lora", None, "stacked"], SearchConfig(beam=2, max_len_b=2)

    def search_directions(engine, directions):
        requests = [GenerationRequest(direction, np.array([9, 20, 2]), search) for direction in directions]
        return [hypotheses[0] for hypotheses in engine.generate(requests)]

    engine = TransformerModel.from_pretrained(parent, backend="cuda", fp32=True)._engine
    store = create_store(engine, client_directory)
    hypotheses = search_directions(engine, [store.get_adapter(name).get_direction(PAIR) for name in names])
    for name, actual in zip(names, hypotheses, strict=True):
        paths = [client_directory / f"{name}.safetensors"] if name else []
        engine = TransformerModel.from_pretrained(parent, adapters=paths, cpu=True, fp32=True)._engine
        (expected,) = search_directions(engine, [engine.get_direction(PAIR)])
        assert actual.tokens.tolist() == expected.tokens.tolist()
        np.testing.assert_allclose(actual.token_scores, expected.token_scores, atol=1e-4)


def test_scores_equal_those_of_a_merged_file_after_a_change_of_precision(parent, client_directory, sentences):
    model = TransformerModel.from_pretrained(parent, adapter_dir=client_directory, cpu=True, int8=True, **KEYWORDS)
    assert model.list_adapters() == sorted(NAMES)
    translation = model.translate(sentences[0], adapter="stacked")
    path = client_directory / "stacked.safetensors"
    merged_model = TransformerModel.from_pretrained(parent, adapters=[path], fp32=True, **KEYWORDS)
    actual = model.to(torch.float32).score(sentences[0], translation, adapter="stacked")["positional_scores"]
    expected = merged_model.score(sentences[0], translation)["positional_scores"]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="2 sentences need as many adapters in adapter, not 1"):
        model.translate(sentences[:2], adapter=["lora"])
    with pytest.raises(UserError, match="fa-en needs an adapter for fa"):
        model.translate(sentences[0], adapter="lora", source_lang="fa")


def test_peft_directories_of_a_gated_model(get_pretrained_directory, sentences, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter_store, "SETTLE_TIME", 0)
    base = get_pretrained_directory("mt5")
    save_random_peft_adapter(base, tmp_path / "all", 0.5, r=4, target_modules="all-linear")
    save_random_peft_adapter(base, tmp_path / "some", 0.5, r=20, lora_alpha=40, target_modules=["v", "wi_1"])
    keywords = KEYWORDS | {"fp32": True}
    expected = [
        TransformerModel.from_pretrained(base, adapters=[tmp_path / name], **keywords).translate(sentences[0])
        for name in ("all", "some")
    ]
    model = TransformerModel.from_pretrained(base, adapter_dir=tmp_path, **keywords)
    assert model.translate([sentences[0]] * 2, adapter=["all", "some"]) == expected
    assert len({*expected, model.translate(sentences[0])}) == 3


def test_a_request_keeps_its_version_and_then_frees_it(engine, tmp_path, install_file, sentences, translate_alone):
    store = create_store(engine, tmp_path, adapter_cache_count=1)
    install_file("lora", "acme")
    first_direction = store.get_adapter("acme").get_direction(PAIR)
    first_weights = weakref.ref(first_direction.lang_pair.packed_adapters[1][0])
    install_file("bottleneck", "acme")
    second_direction = store.get_adapter("acme").get_direction(PAIR)
    second_weights = weakref.ref(second_direction.lang_pair.packed_adapters[1][0])
    install_file("stacked", "beta").with_name("acme.safetensors").unlink()
    assert store.get_adapter("beta").list_pairs() == [PAIR]
    with Scheduler(engine) as scheduler:
        actual = translate_directions(scheduler.create_engine(), [first_direction, second_direction], sentences)
        assert actual == translate_alone("lora") + translate_alone("bottleneck")
        del first_direction, second_direction
        time.sleep(0.2)  # the workers finish their step after they deliver its results
        gc.collect()
        assert (first_weights(), second_weights()) == (None, None)
    assert store.get_statistics()._replace(cached_bytes=0) == (1, 0, 3, 0, 1)


def test_a_bad_file_affects_only_its_name(engine, tmp_path, install_file, sentences, translate_alone, monkeypatch):
    monkeypatch.setattr(adapter_store, "SETTLE_TIME", 0)
    store, file = create_store(engine, tmp_path), AdapterFile.load(install_file("lora", "good"))
    first_key = min(file.tensors)
    replace(file, parent_fingerprint="0" * 16).save(tmp_path / "foreign.safetensors")
    replace(file, tensors=file.tensors | {first_key: torch.zeros(1, 1)}).save(tmp_path / "misshapen.safetensors")
    nan_tensors = {key: tensor * torch.nan for key, tensor in file.tensors.items()}
    replace(file, tensors=nan_tensors).save(tmp_path / "nan.safetensors")
    truncate_file(install_file("lora", "truncated"))
    causes = {"foreign": "another parent", "misshapen": "do not fit", "nan": "NaN", "truncated": "damaged"}
    for name, cause in [*causes.items()] * 2:
        with pytest.raises(AdapterLoadError, match=f"{tmp_path}/{name}.safetensors .*{cause}"):
            store.get_adapter(name)
    assert store.get_statistics().failure_count == len(causes), "a failed version is not read again"
    adapter = store.get_adapter("good")
    truncate_file(install_file("bottleneck", "good"))
    assert store.get_adapter("good") is adapter
    install_file("bottleneck", "truncated")
    assert translate_with_store(engine, store, "truncated", sentences) == translate_alone("bottleneck")
    (tmp_path / "good.safetensors").unlink()
    with pytest.raises(UnknownAdapterError):
        store.get_adapter("good")


def test_a_file_that_is_replaced_while_it_is_read_still_loads(
    engine, tmp_path, install_file, sentences, translate_alone, monkeypatch
):
    def replace_and_open(version):
        monkeypatch.undo()
        install_file("bottleneck", "acme")
        return adapter_store.open_snapshot(version)

    install_file("lora", "acme")
    monkeypatch.setattr(adapter_store, "SETTLE_TIME", 0)
    monkeypatch.setattr(adapter_store, "open_snapshot", replace_and_open)
    assert translate_with_store(engine, create_store(engine, tmp_path), "acme", sentences) == translate_alone(
        "bottleneck"
    )


def test_names_are_not_paths(engine, tmp_path, install_file):
    (directory := tmp_path / "adapters").mkdir()
    install_file("lora", "outside")
    install_file("lora", "adapters/.hidden")
    install_file("lora", "adapters/acme")
    store = create_store(engine, directory)
    assert store.list_names() == ["acme"]
    for name in [
        "../outside",
        f"{tmp_path}/outside",
        "./acme",
        ".hidden",
        "acme.safetensors",
        "",
        "..",
        "a\0",
        "é" * 200,
    ]:
        with pytest.raises(UnknownAdapterError, match="there is no adapter named"):
            store.get_adapter(name)
    with pytest.raises(UserError, match="is not a directory"):
        create_store(engine, tmp_path / "missing")


def test_the_cache_is_bounded_in_bytes(engine, tmp_path, install_file):
    store = create_store(engine, tmp_path, adapter_cache_mb=1)
    for index in range(25):
        install_file("stacked", str(index))
        byte_count = store.get_adapter(str(index)).byte_count
    cached_count = 1_000_000 // byte_count
    assert store.get_statistics() == (cached_count, cached_count * byte_count, 25, 0, 25 - cached_count)


def test_concurrent_replacement_and_eviction(engine, tmp_path, install_file, sentences, translate_alone):
    """Files are overwritten in place, and a cache of one adapter evicts those that other requests are using."""
    versions = {"acme": ["lora", "bottleneck"], "beta": ["other lora", "stacked"], "gamma": ["wide lora"] * 2}
    expected = {name: list(map(translate_alone, sources)) for name, sources in versions.items()}
    store = create_store(engine, tmp_path, adapter_cache_count=1)

    def install_versions(index):
        for name, sources in versions.items():
            install_file(sources[index % 2], name)

    install_versions(0)
    with Scheduler(engine) as scheduler, ThreadPoolExecutor(6) as pool:
        names = list(versions) * 12
        futures = [
            pool.submit(translate_with_store, scheduler.create_engine(), store, name, sentences) for name in names
        ]
        for index, future in enumerate(futures):
            install_versions(index)
            assert future.result() in expected[names[index]]
    assert store.get_statistics().eviction_count > 0
