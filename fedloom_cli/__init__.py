"""The `fedloom` command line. It only parses arguments, calls the other packages and prints their results."""
