"""Lets `python -m deploykit` stand for the command."""

from deploykit.cli.main import main

main()
