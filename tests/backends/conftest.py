from tests.backends.jobs import jobs  # noqa: F401
