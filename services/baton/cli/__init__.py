"""The `baton` command. Answers go to standard output, and everything else to standard error."""

import logging
import os
import sys

import typer

from baton.cli.bench import bench
from baton.cli.doctor import doctor
from baton.cli.drain import down, drain
from baton.cli.generate import chat, generate
from baton.cli.join import join
from baton.cli.plan import plan
from baton.cli.serve import serve
from baton.cli.status import status
from baton.cli.store import store
from baton.cli.terminal import say
from baton.errors import BatonError
from baton_workers.errors import SetupError

app = typer.Typer(
    help="Disaggregated inference for hybrid linear-attention models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, generate, chat, status, bench, plan, drain, join, down, store, doctor):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logger = logging.getLogger("baton")
    logger.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    try:
        app(prog_name="baton")
    except (SetupError, BatonError) as error:
        say(f"error: {' '.join(str(error).split())}")
        sys.exit(1)
