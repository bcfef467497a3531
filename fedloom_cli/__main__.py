"""`python -m fedloom_cli`: the same as the `fedloom` command."""

from fedloom_cli.main import main

main()
