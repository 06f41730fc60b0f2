"""fairseq-adapt: preprocess, train, export and evaluate through `fairseq.api`, and write a report."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fairseq import api
from fairseq.adaptation.corpus import PreparedCorpus, prepare_corpus
from fairseq.adaptation.output_directory import OutputDirectory, compute_checksum, copy_file
from fairseq.adaptation.plan import TrainingPlan
from fairseq.adaptation.record import AFTER, BEFORE, AdaptationRecord
from fairseq.adaptation.report import format_translate_command, render_report
from fairseq.adaptation.training import should_train_in_int8, train_adapter
from fairseq.adaptation.training_log import capture_api_log
from fairseq.adaptation.verdict import compute_verdict
from fairseq.config.adaptation import ADAPT, AdaptConfig
from fairseq.config.invocation import enter_command
from fairseq.errors import UserError, format_list
from fairseq.results import ModelInfo, SystemResult
from fairseq.utils.files import lock_directory, open_text_output

logger = logging.getLogger(__name__)

_DOMAIN = "adapted"  # the adapter's name on a parent that has adapters, which then stay frozen


@dataclass(frozen=True)
class AdaptResult:
    adapter: Path
    report: Path
    is_better: bool  # whether the adapter's chrF on the test set is significantly higher than the parent's
    summary: str  # the same in words, with the scores
    before: SystemResult  # of the parent on the test set
    after: SystemResult


@dataclass(frozen=True)
class _Run:
    """What determines an adapter. Launches with the same `id` continue one another."""

    model: str
    parent: ModelInfo
    corpus: PreparedCorpus
    plan: TrainingPlan
    settings: dict[str, Any]

    @property
    def id(self) -> str:
        identity = json.dumps([self.settings, asdict(self.plan), self.corpus.checksum])
        return hashlib.sha256(identity.encode()).hexdigest()[:16]


def adapt(config: AdaptConfig | None = None, /, **flags: Any) -> AdaptResult:
    """Adapt a model to a corpus, as fairseq-adapt does. A signal in training raises `TrainingInterrupted`."""
    with enter_command(ADAPT, config, flags) as config:
        assert config.paths.output
        output = OutputDirectory(config.paths.output)
        if output.path.exists() and not output.path.is_dir():
            raise UserError(f"--output {output.path} is not a directory")
        output.require_separate_inputs([Path(config.paths.model), *config.corpus.corpus])
        with lock_directory(output.path, wait=False), capture_api_log():
            try:
                return _adapt_model(config, output)
            except KeyboardInterrupt:
                logger.info("interrupted; the same command continues the run")
                raise


def _adapt_model(config: AdaptConfig, output: OutputDirectory) -> AdaptResult:
    record = output.load_record()
    # An absolute path lets the run continue from another working directory.
    model = str(path.resolve()) if (path := Path(config.paths.model)).exists() else config.paths.model
    parent = _read_parent_info(model)
    previous_data_bin = output.get_data_bin(record.run_id) if record and not config.overwrite.overwrite else None
    with prepare_corpus(config, model, output.path / ".new-data-bin", previous_data_bin) as corpus:
        plan = TrainingPlan.create(config.training, corpus.summary.split_sizes["train"], parent.architecture)
        run = _Run(model, parent, corpus, plan, _get_settings(config, model, parent, corpus))
        if record and record.run_id == run.id and output.has_adapter_of(record):
            logger.info("the adapter is up to date, so there is nothing to train")
        else:
            if not config.overwrite.overwrite:
                output.require_replaceable(record, run.id, run.settings, corpus.test_sources)
            corpus.require_held_out_sets()
            record = _build_adapter(config, run, output)
        copy_file(corpus.rejected_path, output.rejected_path)

    command = format_translate_command(config.paths.model, output.adapter_path, *corpus.pair.languages)
    with open_text_output(output.report_path) as stream:
        stream.write(render_report(record, command))
    record.save(output.record_path)
    output.remove_stale_files(run.id)

    verdict = compute_verdict(record)
    summary = f"{verdict.headline} {verdict.details}"
    logger.info(f"wrote {output.adapter_path} and {output.report_path}")
    logger.log(logging.INFO if verdict.is_better else logging.WARNING, summary)
    if verdict.is_better:
        logger.info(f"to use it: {command}")
    return AdaptResult(output.adapter_path, output.report_path, verdict.is_better, summary, record.before, record.after)


def _read_parent_info(model: str) -> ModelInfo:
    logger.info(f"loading {model}")
    if not isinstance(parent := api.info(model), ModelInfo):
        raise UserError(f"--model {model} is an adapter file; name the model to adapt")
    if domains := [adapter.name for adapter in parent.adapters if adapter.kind == "domain"]:
        raise UserError(
            f"--model {model} already has adapters for the domain {format_list(domains)}; "
            "remove them with `fairseq-adapters export MODEL --domain none -o parent.pt`"
        )
    return parent


def _get_settings(config: AdaptConfig, model: str, parent: ModelInfo, corpus: PreparedCorpus) -> dict[str, Any]:
    return {
        "model": model,
        "model_fingerprint": parent.parent_fingerprint,
        "source_lang": corpus.pair.source,
        "target_lang": corpus.pair.target,
        "seed": config.device.seed,
        **config.training.get_values(),
    }


def _build_adapter(config: AdaptConfig, run: _Run, output: OutputDirectory) -> AdaptationRecord:
    """Train and evaluate in the run's directory, and only then replace the adapter in `output`."""
    corpus, plan, run_directory = run.corpus, run.plan, output.get_run_directory(run.id)
    data_bin, new_adapter = output.get_data_bin(run.id), run_directory / "adapter.safetensors"
    if data_bin.exists():
        logger.info(f"continuing the run in {run_directory}")
    else:
        run_directory.mkdir(parents=True, exist_ok=True)
        corpus.data_bin.rename(data_bin)
    logger.info(f"training LoRA of rank {plan.lora_rank}, in batches of {plan.batch_size} pairs")
    common_flags: dict[str, Any] = {"source_lang": corpus.pair.source, "target_lang": corpus.pair.target}
    common_flags |= config.device.get_explicit_values()
    train_flags = common_flags | {
        "finetune_from_model": run.model,
        "domain": _DOMAIN if run.parent.adapters else None,
        "int8": should_train_in_int8(config.device),
        "checkpoint_activations": config.memory.checkpoint_activations,
    }
    outcome = train_adapter(plan, data_bin, run_directory, train_flags, config.logging.shows_progress_bar)
    api.export(outcome.checkpoint, output=new_adapter, overwrite=True)

    logger.info(f"translating {len(corpus.test_sources):,} test sentences without and with the adapter")
    evaluation = api.evaluate(data_bin, system={BEFORE: run.model, AFTER: [run.model, new_adapter]}, **common_flags)
    output.install_adapter(new_adapter)
    return AdaptationRecord(
        run_id=run.id,
        settings=run.settings,
        adapter_checksum=compute_checksum(new_adapter),
        corpus_names=[path.name for path in config.corpus.corpus],
        split_sizes=corpus.summary.split_sizes,
        rejection_counts=corpus.summary.rejection_counts,
        hyperparameters=asdict(plan),
        decay_start=outcome.decay_start,
        adapter_update=outcome.checkpoint_update,
        train_losses=list(outcome.train_losses.items()),
        valid_losses=list(outcome.valid_losses.items()),
        sources=corpus.test_sources,
        references=corpus.test_references,
        systems={name: asdict(results[str(corpus.pair)]) for name, results in evaluation.systems.items()},
        signatures=evaluation.report["signatures"],
    )
