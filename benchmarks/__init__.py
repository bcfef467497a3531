"""Benchmarks of Fedloom, alone and against other frameworks (its peers). `README.md` lists the commands."""
