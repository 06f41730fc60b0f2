"""fairseq-serve: loading the model, and serving it until a signal arrives."""

import logging
from contextlib import ExitStack
from typing import Any

from fairseq.config.invocation import enter_command
from fairseq.config.server import SERVE, ServeConfig
from fairseq.errors import import_optional_library

logger = logging.getLogger(__name__)

_LIBRARIES = ("starlette", "uvicorn", "httptools", "python_multipart", "prometheus_client")


def serve(config: ServeConfig | None = None, /, **flags: Any) -> None:
    """Serve translations over HTTP, as fairseq-serve does. After SIGTERM, finish the accepted requests and return."""
    with enter_command(SERVE, config, flags) as config:
        for name in _LIBRARIES:
            import_optional_library(name, "serve")
        _run_server(config)


def _run_server(config: ServeConfig) -> None:
    from starlette.middleware.cors import CORSMiddleware
    from starlette.types import ASGIApp

    from fairseq.inference.adapter_store import AdapterStore
    from fairseq.inference.engine import Engine
    from fairseq.inference.scheduler import Scheduler
    from fairseq.ops.device import configure_allocator
    from fairseq.server.accounts import AccountStore
    from fairseq.server.application import Application
    from fairseq.server.connections import create_listener, format_url, run_http_server
    from fairseq.server.glossaries import GlossaryStore
    from fairseq.server.reloading import reload_periodically
    from fairseq.server.service import TranslationService

    with ExitStack() as resources:
        # These report the operator's mistakes before the model loads, which can take minutes.
        accounts = AccountStore(config.server)
        listener = resources.enter_context(create_listener(config.server.host, config.server.port))
        glossaries = GlossaryStore(config.server.glossary_dir, config.limits)

        configure_allocator()
        engine = Engine.load(config.engine)
        adapters = AdapterStore(engine, config.adapter_store)
        service = TranslationService(config, engine, resources.enter_context(Scheduler(engine)), adapters, glossaries)
        resources.callback(service.close)
        service.warm_up()

        application: ASGIApp = Application(config, service, accounts, glossaries)
        if origins := config.server.allowed_origins:
            application = CORSMiddleware(application, origins, allow_methods=["*"], allow_headers=["*"])
        resources.enter_context(reload_periodically(accounts.reload, glossaries.reload))
        logger.info(f"serving {len(adapters.list_names()):,} adapters at {format_url(listener)}")
        run_http_server(application, listener, config.limits)
    logger.info("the server has stopped")
