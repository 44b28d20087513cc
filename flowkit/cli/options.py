"""The parameters that several subcommands take."""

import os

import click

from flowkit.cli.arguments import SOURCES

run_argument = click.argument("id", metavar="RUN")
input_option = click.option(
    "--input", "-i", "given", metavar="JSON", help=f"An object of the arguments: {SOURCES}."
)
pool_option = click.option(
    "--pool", "pools", metavar="NAME", multiple=True, help="Serve this pool too. May be repeated."
)
limit_option = click.option(
    "--limit", type=click.IntRange(1, 100_000), default=100, show_default=True, help="Show at most this many."
)
by_option = click.option(
    "--by",
    metavar="NAME",
    default=lambda: os.environ.get("USER", ""),
    help="Whose word it is. The default is $USER.",
)
repeat_option = click.option(
    "--repeat",
    metavar="STEP",
    multiple=True,
    help="Allow this irreversible step to run again. May be repeated.",
)
