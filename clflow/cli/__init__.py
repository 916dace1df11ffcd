"""The command line. Commands import what they work with only when they run, which keeps `--help` quick."""

from clflow.cli.app import main

__all__ = ["main"]
