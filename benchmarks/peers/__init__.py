"""The peer frameworks' side of each benchmark. It runs in their environments, where Fedloom is not installed."""
