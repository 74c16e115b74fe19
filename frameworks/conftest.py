from tests.conftest import project, stage  # noqa: F401
