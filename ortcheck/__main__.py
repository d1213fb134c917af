"""Run the command line as `python -m ortcheck`."""

from ortcheck.cli import main

main()
