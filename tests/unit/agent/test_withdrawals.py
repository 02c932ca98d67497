"""Which GPUs a device plugin withholds, whether an Xid explains that, and whether the plugin is there at all."""

import pytest
from msgspec.structs import replace

from backstop_agent import health
from backstop_agent.nvidia import log as nvidia_log
from backstop_agent.nvidia import withdrawals
from backstop_agent.pods import plugin_socket
from backstop_agent.readings import Allocation
from backstop_core.faults import Gpu, HealthRecord, Inventory
from backstop_sandbox.device_plugin import DevicePlugin
from backstop_sandbox.hardware import Hardware
from tests.support.agent.rig import Rig

GPU = "nvidia.com/gpu"
BAD, GOOD = "0000:3b:00", "0000:5e:00"
GPUS = (Gpu(BAD, "GPU-a", mig=("MIG-a1", "MIG-a2")), Gpu(GOOD, "GPU-b", mig=("MIG-b1",)))


class Node(Rig):
    def __init__(self, **detection):
        super().__init__(**detection)
        self.health = self.health.with_record(inventory=Inventory(GPUS)).with_blindness("nvml", "")
        self.pods = {"ns/holder": "GPU-a", "ns/neighbour": "GPU-b"}

    def xid(self, number, age=0):
        detection = self.settings.detection
        item = nvidia_log.from_xid(BAD, number, "", detection)
        logged = health.on_log(self.health, item, self.now, detection, age)
        self.health = withdrawals.on_log(logged, item, self.now - age, detection)

    def offers(self, *ids, short=True, answers=None, polls=3):
        pods = {pod: frozenset({(GPU, id_)}) for pod, id_ in self.pods.items()}
        allocation, plugin = Allocation(pods, frozenset((GPU, id_) for id_ in ids)), withdrawals.Plugin(short, answers)
        for _ in range(polls):
            polled = withdrawals.on_allocation(self.health, allocation, plugin, self.now, self.settings)
            self.health = health.on_pods(polled, allocation, self.now, self.settings)
            self.now += 5

    @property
    def withdrawn(self):
        return {fault.device: fault.reason for fault in self.health.faults if fault.is_withdrawal}


def test_a_withheld_gpu_has_its_holder_named_and_is_dated_from_the_first_poll():
    node = Node()
    began = node.now
    node.offers("GPU-b", polls=2)
    assert node.withdrawn == {}
    node.offers("GPU-b", polls=1)
    [fault] = node.health.faults
    assert (fault.device, fault.reason, fault.since, node.fence) == (BAD, "Withheld", began, None)
    assert [holder.pod for holder in node.health.record.holders[BAD]] == ["ns/holder"]
    node.offers("GPU-a", "GPU-b", short=False, polls=1)
    assert (node.health.faults, node.health.record.holders) == ((), {})


@pytest.mark.parametrize(
    ("xids", "reason"),
    [
        ([69], "Withdrawn"),
        ([94], "Withdrawn"),
        ([63], "Withdrawn"),
        ([13], "Withheld"),
        ([109], "Withheld"),
        ([9999], "Withheld"),
        ([9999, 69], "Withheld"),
        ([79], None),
    ],
)
def test_only_a_harmless_xid_on_which_the_plugin_acts_explains_it(xids, reason):
    node = Node()
    for number in xids:
        node.xid(number)
    node.offers("GPU-b")
    assert node.withdrawn.get(BAD) == reason


def test_an_xid_that_the_operator_has_rated_is_known():
    node = Node(xids={9999: "info"})
    node.xid(9999)
    node.offers("GPU-b")
    assert node.withdrawn == {BAD: "Withdrawn"}


@pytest.mark.parametrize("since", ["a week before the agent", "a restart", "a clear"])
def test_the_harmless_xid_is_remembered_while_the_gpu_is_withheld(since):
    node = Node()
    node.xid(69, age=7 * 86400 * ("week" in since))
    if since == "a restart":
        node.restart()
    elif since == "a clear":
        node.offers("GPU-b")
        node.health = health.on_clear(node.health, HealthRecord(1, cleared_at=node.now))
        node.health = node.health.with_record(inventory=replace(node.health.record.inventory, gpus=GPUS))
    node.offers("GPU-b", polls=1000)
    assert node.withdrawn == {BAD: "Withdrawn"}


def test_an_xid_after_which_the_gpu_stayed_on_offer_explains_nothing_later():
    node = Node()
    node.xid(69)
    node.offers("GPU-a", "GPU-b", short=False, polls=20)
    node.offers("GPU-b")
    assert node.withdrawn == {BAD: "Withheld"}


@pytest.mark.parametrize(
    ("answers", "nvml", "withheld", "away"),
    [(True, "", 2, False), (False, "", 0, True), (None, "", 0, False), (False, "no driver", 0, False)],
    ids=["live", "away", "its folder is not mounted", "away, and the GPUs cannot be seen"],
)
def test_with_nothing_on_offer_the_socket_decides(answers, nvml, withheld, away):
    node = Node()
    node.health = node.health.with_blindness("nvml", nvml)
    node.offers(answers=answers)
    assert (len(node.withdrawn), node.health.record.plugin_away) == (withheld, away)


@pytest.mark.parametrize("offered", [["GPU-b"], ["GPU-a::0", "GPU-b::0"]], ids=["left out", "now shared"])
def test_a_plugin_that_was_set_up_otherwise_withholds_nothing(offered):
    node = Node()
    node.offers(*offered, short=False)
    assert node.withdrawn == {}


@pytest.mark.parametrize(
    ("held", "offered"),
    [
        ("GPU-a::0", ["GPU-a::0", "GPU-b::0", "GPU-b::1"]),
        ("GPU-a::1", ["GPU-a::0", "GPU-b::0"]),
        ("MIG-a1", ["MIG-a1", "MIG-b1"]),
    ],
    ids=["a free replica", "a held replica", "a MIG device"],
)
def test_a_gpu_of_which_one_part_is_withheld_fences_its_node(held, offered):
    node = Node()
    node.pods = {"ns/holder": held}
    node.offers(*offered)
    node.grant()
    assert (node.withdrawn, node.fence) == ({BAD: "Withheld"}, "gpu")
    node.offers(*offered)
    assert node.fence == "gpu"


async def test_only_a_socket_of_nvidias_that_accepts_counts(tmp_path_factory):
    plugin = DevicePlugin(hardware := Hardware(tmp_path_factory.mktemp("p"), "n0"))
    hardware.close()
    ours, others = withdrawals.socket_patterns([GPU]), withdrawals.socket_patterns(["nvidia.com/gpu.shared"])
    assert await plugin_socket.answers(plugin.folder, ours) is None
    await plugin.start()
    assert [await plugin_socket.answers(plugin.folder, patterns) for patterns in (ours, others)] == [True, False]
    await plugin.stop()
    assert await plugin_socket.answers(plugin.folder, ours) is False


@pytest.mark.parametrize(("xid", "withheld"), [(79, {}), (119, {GOOD: "Withheld"})])
def test_a_plugin_that_withholds_all_for_a_lost_gpu_breaks_no_neighbour(xid, withheld):
    node = Node()
    node.xid(xid)
    node.offers(answers=True)
    assert node.withdrawn == withheld


def test_a_gpu_that_was_withheld_before_another_was_lost_stays_so():
    node = Node()
    node.offers("GPU-a", polls=9)
    node.xid(79)
    node.offers(answers=True)
    assert node.withdrawn == {GOOD: "Withheld"}
