"""The one rule for a PCIe link that is too narrow, be it a GPU's or a NIC's."""

from collections.abc import Iterable

from backstop_agent.readings import PcieLink


def expected_width(link: PcieLink, peers: Iterable[PcieLink] = ()) -> int:
    """The width that the link should have at least, by its own limit and by the machine's other cards of its model.

    Many healthy machines give a card half of its lanes, so that alone is no fault. Nor are several such cards beside
    wider ones, since those sit in another kind of slot.
    """
    widths = [peer.width for peer in peers if peer.model == link.model and peer is not link]
    is_alone = widths and link.model and link.width not in widths
    return max(link.max_width // 2, min(max(widths), link.max_width or 32) if is_alone else 0)
