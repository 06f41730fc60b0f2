"""zero_shot_study.sh at a size that only checks its data split and the dependencies between its stages."""

from helpers import ROOT, read_lines, run_command, run_process, write_lines

TINY_SIZES = {"OWN_LINES": 10, "VOCABULARY": 600, "BOTTLENECK": 16, "PARENT_UPDATES": 4, "ADAPTER_UPDATES": 3}


def run_study(directory, **variables):
    """Run on a corpus whose lines end with their index, and return the output directory."""
    raw_directory, output_directory = directory / "raw text", directory / "the study"
    for language in ("en", "de", "fr", "cs"):
        for split, line_count in (("train", 50), ("valid", 2)):
            lines = [f"{split} {language} {index}" for index in range(line_count)]
            write_lines(raw_directory / f"{split}.{language}", lines)
    command = ["bash", ROOT / "examples/adapters/zero_shot_study.sh", raw_directory, output_directory]
    run_process(command, env={name: str(value) for name, value in (TINY_SIZES | variables).items()})
    return output_directory


def read_line_indices(path):
    return [int(line.split()[-1]) for line in read_lines(path)]


def get_checkpoint_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*/*.pt")}


def test_parallel_and_monolingual_training_lines_are_disjoint(tmp_path):
    output_directory = run_study(tmp_path, STAGES="data")
    expected_indices = {}
    for language, offset in (("de", 20), ("fr", 30), ("cs", 40)):
        expected_indices[f"train.{language}-en.{language}"] = list(range(20))
        expected_indices[f"train.{language}-en.en"] = list(range(20))
        expected_indices[f"train.{language}-{language}.{language}"] = list(range(offset, offset + 10))
    assert {path.name: read_line_indices(path) for path in (output_directory / "text").iterdir()} == expected_indices
    training_pairs = {path.name.split(".")[1] for path in (output_directory / "data-bin").glob("train.*.bin")}
    assert training_pairs == {"de-en", "en-de", "de-de", "fr-en", "en-fr", "fr-fr", "cs-en", "en-cs", "cs-cs"}


def test_recipe_stages_train_unseen_pairs_and_are_skipped_on_a_rerun(tmp_path):
    variables = {"STAGES": "data bare parent recipe", "SCHEME": "target-in-both"}
    output_directory = run_study(tmp_path, **variables)
    assert "de-fr" in run_command("adapters", "info", output_directory / "recipe/finished.pt").stdout
    expected_mtimes = get_checkpoint_mtimes(output_directory)
    run_study(tmp_path, **variables)
    assert get_checkpoint_mtimes(output_directory) == expected_mtimes
