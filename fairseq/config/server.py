"""The flags of fairseq-serve."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from fairseq.config.adapter_store import AdapterStoreConfig
from fairseq.config.command import Command
from fairseq.config.commands import InferenceConfig
from fairseq.config.data import DataConfig
from fairseq.config.flags import ConfigSection, flag, parse_names
from fairseq.config.inference import OutputConfig, SearchConfig, SentenceSplittingConfig
from fairseq.config.model import ModelPathConfig
from fairseq.errors import UserError

MEBIBYTE = 1 << 20


def is_loopback(host: str) -> bool:
    """No name is resolved, because DNS may give another answer later."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class ServerConfig(ConfigSection):
    """Server"""

    host: str = flag("127.0.0.1", "the address to listen on; any but loopback needs --api-keys")
    port: int = flag(8000, "the port; 0 selects a free one", at_least=0, at_most=65535)
    api_keys: Path | None = flag(None, "a TOML file that binds each API key to adapters and glossaries")
    glossary_dir: Path | None = flag(None, "serve its NAME.SOURCE-TARGET.tsv files, and store uploaded glossaries here")
    allowed_hosts: tuple[str, ...] = flag(
        (), "names that the Host header may have in addition to loopback's, such as a proxy's", parse=parse_names
    )
    allowed_origins: tuple[str, ...] = flag(
        (), "origins of other sites whose pages may send requests, as in https://cat.example", parse=parse_names
    )

    def validate(self) -> None:
        if not (is_loopback(self.host) or self.api_keys):
            raise UserError(f"--host {self.host!r} is not a loopback address, so it needs --api-keys")
        for origin in self.allowed_origins:
            if "/" in (authority := origin.partition("://")[2]) or not authority:
                raise UserError(f"--allowed-origins has {origin!r}; write SCHEME://HOST[:PORT], without a path")
        for host in self.allowed_hosts:
            if "/" in host or host.count(":") == 1:
                raise UserError(f"--allowed-hosts has {host!r}; write the name without a scheme or a port")


@dataclass(frozen=True)
class LimitsConfig(ConfigSection):
    """Limits"""

    max_body_bytes: int = flag(MEBIBYTE, "of a request, except a glossary's; more gives 413", at_least=1)
    max_texts: int = flag(1000, "in a request; more gives 413", at_least=1)
    max_queue_length: int = flag(512, "unfinished translation requests; more gives 429", at_least=1, at_most=10_000)
    max_glossaries: int = flag(1000, "that one key can upload; more gives 413", at_least=0)
    max_glossary_bytes: int = flag(10 * MEBIBYTE, "of all glossaries that one key uploads; more gives 413", at_least=1)
    client_timeout: int = flag(30, "seconds for a client to send its headers, and again its body", at_least=1)
    drain_timeout: int = flag(60, "seconds for unfinished requests after SIGTERM", at_least=0)


@dataclass(frozen=True)
class ServeConfig(InferenceConfig):
    server: ServerConfig
    adapter_store: AdapterStoreConfig
    limits: LimitsConfig
    search: SearchConfig
    output: OutputConfig
    sentence_splitting: SentenceSplittingConfig


SERVE = Command(
    "fairseq-serve",
    "Serve one model and any number of adapters over HTTP, with LibreTranslate's and DeepL's protocols.",
    ServeConfig,
    [DataConfig, ModelPathConfig, AdapterStoreConfig, ServerConfig, LimitsConfig],
    unused_flags=[
        "required_batch_size_multiple",
        "log_interval",
        "tensorboard_logdir",
        "wandb_project",
        "log_format",
        "no_progress_bar",
    ],
    refused_flags={
        "nbest": "a request asks for alternatives",
        "print_alignment": "use fairseq-interactive",
        "retain_iter_history": "use fairseq-interactive",
    },
)
