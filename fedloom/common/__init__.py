"""Errors, files, configuration and other utilities that every layer uses."""
