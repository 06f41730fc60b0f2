"""The models, adapters and requests of the serving parts."""

import shlex
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from scripts.benchmark import serving_jobs
from scripts.benchmark.load_client import format_request
from scripts.benchmark.workspace import PARENT_PATH, Workspace, quote_path

CLIENT_COUNT = 64


class ServedModel(NamedTuple):
    name: str
    path: str
    source: str
    target: str
    beam: int
    size_flag: str  # of fairseq-train, which selects the type of the adapters
    adapter_size: int
    line_count: int  # that are timed

    @property
    def is_pretrained(self) -> bool:
        return self.path != PARENT_PATH

    @property
    def api_options(self) -> dict[str, object]:
        return {"source_lang": self.source, "target_lang": self.target, "beam": self.beam}

    def format_request(self, line: str, adapter: str) -> bytes:
        parameters = {"q": line, "source": self.source, "target": self.target, "adapter": adapter}
        return format_request("/translate", parameters)


MODELS = {
    "t5-small": ServedModel("t5-small", "google-t5/t5-small", "en", "de", 4, "--lora-rank", 16, 200),
    "recipe": ServedModel("recipe", PARENT_PATH, "de", "en", 5, "--adapter-latent-size", 64, 1000),
}


def list_models(workspace: Workspace) -> list[ServedModel]:
    return [MODELS[name] for name in workspace.arguments.served_models]


def read_source_lines(workspace: Workspace, model: ServedModel) -> list[str]:
    lines = workspace.get_text_path(f"test.{model.source}").read_text(encoding="utf-8").splitlines()
    return lines[: workspace.arguments.sentences or model.line_count]


def prepare_adapter(workspace: Workspace, model: ServedModel, size: int) -> Path:
    """Return an adapter file with one small update, so that its translations are as long as the parent's.

    The update has no warm-up, whose first rate is zero: LoRA factors that are still zero would be skipped.
    """
    directory, toolkit, data = f"serving/{model.name}-{size}", workspace.toolkit, "data-bin"
    if not (path := workspace.directory / directory / "adapter.safetensors").exists():
        languages = f"--lang-pairs {model.source}-{model.target}"
        if model.is_pretrained:
            prefix, data = quote_path(workspace.get_text_path("test.de").with_suffix("")), f"{directory}/data-bin"
            toolkit.run("preprocess", f"--pretrained {model.path} {languages} --trainpref {prefix} --destdir {data}")
        flags = f"""{data} {languages} --finetune --finetune-from-model {model.path} {model.size_flag} {size} --lr 1e-5
            --lr-scheduler fixed --warmup-updates 0 --max-tokens 200 --max-update 1 --disable-validation
            --distributed-world-size 1 --save-dir {directory}"""
        toolkit.run("train", flags)
        toolkit.run("adapters", f"export {directory}/checkpoint_last.pt -o {quote_path(path)}")
    return path


@contextmanager
def create_variants(workspace: Workspace, adapter_path: Path, count: int, noise: float) -> Iterator[Path]:
    """Yield a temporary directory of different adapters, whose names are the integers below `count`."""
    with TemporaryDirectory(dir=workspace.directory) as directory:
        job = serving_jobs.write_adapter_variants
        workspace.toolkit.run_job(job, path=str(adapter_path), directory=directory, count=count, noise=noise)
        yield Path(directory)


def start_server(
    workspace: Workspace, model: ServedModel, adapter_directory: Path, flags: str
) -> AbstractContextManager[int]:
    """The context's value is the port."""
    arguments = f"--path {model.path} --beam {model.beam} --adapter-dir {quote_path(adapter_directory)} {flags}"
    return workspace.toolkit.run_server("fairseq.cli", "serve", "--port", "0", *shlex.split(arguments))
