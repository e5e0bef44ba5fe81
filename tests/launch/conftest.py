import pytest


@pytest.fixture(scope="session")
def unbroken(on_two_workers):
    """A long run of the network alone on two workers, in which nothing goes wrong."""
    return on_two_workers / "unbroken"
