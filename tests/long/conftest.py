from tests.e2e.conftest import _lender, world  # noqa: F401
