"""The REST API, one module per resource.

A route's docstring is its OpenAPI description. Its name, which is the function's unless `name=` is given, is its
OpenAPI operation id and its `route` label in the metrics, so it must not change.
"""
