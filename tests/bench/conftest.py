from tests.reuse import reused_steps  # noqa: F401
