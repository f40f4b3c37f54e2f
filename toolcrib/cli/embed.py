"""`toolcrib embed`."""

import argparse
import asyncio
from pathlib import Path

from toolcrib.cli.output import CommandError, print_text
from toolcrib.cli.target import load_server
from toolcrib.config.extras import format_install_hint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--app", type=Path, default=Path(), metavar="DIR", help="the app (default: .)")


def run(arguments: argparse.Namespace) -> int:
    from toolcrib.search.finder import build_embedding_texts, list_searchable_tools

    runtime = load_server(arguments.app)
    settings, tools = runtime.settings.hybrid, list_searchable_tools(runtime)
    if len(tools) == len(runtime.tools) or not tools:
        raise CommandError("The app has no tools to search. Use register(app, ..., search=True).")
    if settings is None:
        raise CommandError("Only hybrid search uses vectors. Set TOOLCRIB_SEARCH=hybrid.")
    try:
        from toolcrib.search.hybrid import write_vectors

        computed_count = asyncio.run(write_vectors(settings, build_embedding_texts(tools)))
    except ImportError as error:
        raise CommandError(f"{error}. This needs {format_install_hint('hybrid')}") from None
    except Exception as error:  # The hub, the model runtime and the file system raise unrelated types.
        raise CommandError(f"Cannot embed with {settings.model}: {error}") from None
    print_text(f"{settings.vectors} covers {len(tools)} tools. {computed_count} vectors were computed.")
    return 0
