"""How long a broken watch waits before it lists again."""

import pytest

from backstop_core import mirror
from backstop_core.kube import ApiError


@pytest.mark.parametrize(
    ("status", "watched", "last"),
    [(410, 60, 0.2), (0, 60, 0.2), (410, 0.01, 10), (403, 0, 10), (0, 0, 3)],
    ids=["expiries far apart", "cuts far apart", "expiries at once", "refused", "no answer"],
)
def test_only_breaks_in_quick_succession_add_up(status, watched, last):
    delay = mirror.FIRST_DELAY
    for _ in range(20):
        delay = mirror.next_delay(delay, ApiError(status, "broken"), watched)
    assert delay == last
