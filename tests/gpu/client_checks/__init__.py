"""The ranks of tests/gpu/clients. Each `NAME_calls` module has a `run`, which returns the client's version."""
