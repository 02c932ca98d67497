"""What the API server's error statuses mean to us."""

import contextlib
from collections.abc import Iterator

from backstop_core.kube import ApiError

REFUSED = (400, 403, 422)
"""The statuses with which RBAC, an admission policy or a webhook says no."""


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Works as `contextlib.suppress` does, for the errors with these statuses."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
