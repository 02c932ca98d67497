"""One QEMU guest with a real kernel, containerd and kubelet, as a node of the sandbox."""

import asyncio
import base64
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

from backstop_sandbox import tools
from backstop_sandbox.hardware import Hardware
from tests.environments.node import building

NAME = "real"
HERE = Path(__file__).parent
NICS = ("nic0", "nic1")
COREDNS = ("coredns==1.8.4",)
IDLE = "#include <signal.h>\n#include <unistd.h>\nint main(void) { signal(SIGTERM, _exit); for (;;) pause(); }"
NVML = '#include <stdlib.h>\n#define getenv(name) "/host/run/nvidia/sim"\n#define DRIVER 570\n#include "nvml.c"'
"""The simulated library with a fixed folder, so that the DaemonSet needs no change."""
UNITS = ("rig-setup", "rig-commands", "rig-plugin", "coredns", "kubelet")


def _compile(source, target, *flags):
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-xc", "-", f"-I{tools.HERE}", *flags, "-o", target], input=source, text=True, check=True)


def _link(source, target):
    subprocess.run(["cp", "-al", source, target], check=True)


def _machine(root):
    """The options that start this root's kernel."""
    [kernel], [initrd] = root.glob("boot/vmlinuz-*"), root.glob("boot/initrd.img-*")
    return ["qemu-system-x86_64", "-machine", "q35", "-nodefaults", "-display", "none", "-kernel", kernel], initrd


async def accelerator(root):
    """Some virtual machines have a /dev/kvm that opens, and on which no kernel starts. So this tries one."""
    async with tools.cached("kvm", root.parent.name.encode()) as (folder, is_missing):
        if is_missing:
            command = [*_machine(root)[0], "-accel", "kvm", "-cpu", "host", "-m", "512", "-no-reboot"]
            command += ["-append", "console=ttyS0 panic=-1", "-serial", f"file:{folder / 'console'}"]
            (folder / "console").touch()
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(command, capture_output=True, timeout=15, check=False)
    works = b"Kernel panic" in (folder / "console").read_bytes()
    return ("kvm", "host") if works else ("tcg", "Westmere")


class Guest:
    def __init__(self, box, root, images):
        self._box, self._root, self._images = box, root, images
        self._token, self._turn = secrets.token_hex(8), asyncio.Lock()

    async def _make_disk(self, folder):
        """Its files are hard links into the cache, so none is ever written to: each is new or replaced."""
        _link(self._root, root := folder / "root")
        (root / "etc/containerd/config.toml").unlink()
        shutil.copytree(HERE / "root", root, dirs_exist_ok=True)
        for unit in UNITS:
            (root / f"etc/systemd/system/multi-user.target.wants/{unit}.service").symlink_to(f"../{unit}.service")
        shutil.copy(self._box.plane.tools.bin / "kubelet", root / "usr/local/bin")
        shutil.copy(await tools.conda("coredns", COREDNS) / "coredns", root / "usr/local/bin")
        kubeconfig = self._box.plane.kubeconfig.read_text().replace(self._box.plane.server, "https://10.96.0.1")
        (root / "etc/rig/kubeconfig").write_text(kubeconfig)
        (root / "etc/rig/marker").write_text(self._token)
        _compile(
            NVML,
            root / "usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1",
            "-shared",
            "-fPIC",
            "-Wl,-soname,libnvidia-ml.so.1",
        )
        with contextlib.closing(Hardware(folder / "hardware", NAME)) as hardware:
            shutil.copytree(hardware.nvml, root / "etc/rig/sim")
        _compile(IDLE, root / "images/idle/idle", "-static")
        building.stand_in(root / "images/idle.tar", "idle:1", "idle.marker", {"Entrypoint": ["/idle"]})
        for tag, built in self._images.items():
            for service in building.SERVICES:
                _link(built / service, root / f"images/{service}-{tag}")
                config, marker = json.loads((built / f"{service}.json").read_text()), f"{service}-{tag}.marker"
                building.stand_in(root / f"images/{service}-{tag}.tar", f"gpu-backstop-{service}:{tag}", marker, config)
        _link(self._images["old"] / "agent", root / "opt/plugin")
        await tools.run_step(
            "Making the guest's disk",
            ["mke2fs", "-q", "-t", "ext4", "-d", "root", "disk", "8G"],
            folder,
            {"PATH": os.environ["PATH"]},
        )

    @contextlib.asynccontextmanager
    async def running(self):
        plane, (accel, cpu) = self._box.plane, await accelerator(self._root)
        qemu, initrd = _machine(self._root)
        relay = f"{self._root}/bin/busybox nc 127.0.0.1 {plane.server.rpartition(':')[2]}"
        options = {
            "-accel": [accel],
            "-cpu": [cpu],
            "-m": ["3072"],
            "-initrd": [initrd],
            "-append": ["root=/dev/vda rw console=ttyS0 mitigations=off net.ifnames=0 apparmor=0 loglevel=4"],
            "-serial": [f"file:{self._box.processes.log('console')}"],
            "-qmp": [f"unix:{plane.folder / 'qmp'},server=on,wait=off"],
            "-chardev": [f"socket,id=commands,path={plane.folder / 'commands'},server=on,wait=off"],
            "-global": ["ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off"],
            # The guest can reach the sandbox's API server, and nothing else.
            "-netdev": [f"user,id=out,restrict=on,net=10.96.0.0/24,guestfwd=tcp:10.96.0.1:443-cmd:{relay}"],
            "-device": [
                "virtio-net-pci,netdev=out,romfile=",
                "virtio-rng",
                "virtio-serial",
                "virtserialport,chardev=commands,name=rig",
            ],
        }
        for number, nic in enumerate(NICS, 1):
            options["-netdev"].append(f"hubport,id={nic}-cable,hubid={number}")
            options["-device"].append(f"pcie-root-port,id={nic}-slot,chassis={number}")
            options["-device"].append(f"virtio-net-pci,id={nic},netdev={nic}-cable,bus={nic}-slot,romfile=")
        with tempfile.TemporaryDirectory(dir=tools.cache_dir(), prefix="guest-") as folder:
            await self._make_disk(Path(folder))
            options["-drive"] = [f"file={folder}/disk,format=raw,if=virtio,cache=unsafe"]
            tools.say(
                f"Starting the guest {'with KVM' if accel == 'kvm' else 'under emulation, as KVM does not work here'}"
            )
            flags = [part for flag, values in options.items() for value in values for part in (flag, value)]
            await self._box.processes.start("qemu", [*qemu, *flags], {"PATH": os.environ["PATH"]})
            # By then it has opened the disk. With the folder gone, not even a killed run leaves gigabytes behind.
            await plane.until("QEMU", lambda: (plane.folder / "qmp").exists())
            await self.hardware("query-status")
        try:
            self._reader, self._writer = await asyncio.open_unix_connection(plane.folder / "commands", limit=1 << 26)
            with contextlib.closing(self._writer):
                yield self
        finally:
            await self._box.processes.stop("qemu")

    async def run(self, script, seconds=600):
        """The one way to run anything in the guest. The script goes over its serial port, and checks where it is."""
        checked = f'set -e; test "$(cat /etc/rig/marker)" = {self._token}\n{script}'
        async with self._turn, asyncio.timeout(seconds):
            self._writer.write(base64.b64encode(checked.encode()) + b"\n")
            status, _, output = (await self._reader.readline()).partition(b" ")
        said = base64.b64decode(output).decode(errors="replace")
        assert status == b"0", f"in the guest: {script}\n{said}"
        return said

    async def hardware(self, command, **arguments):
        """Through QEMU's monitor."""
        reader, writer = await asyncio.open_unix_connection(self._box.plane.folder / "qmp")
        with contextlib.closing(writer):
            for request in ({"execute": "qmp_capabilities"}, {"execute": command, "arguments": arguments}):
                writer.write(json.dumps(request).encode())
                while "return" not in (reply := json.loads(await reader.readline())):
                    assert "error" not in reply, reply

    async def lose_gpu(self, index):
        """The kernel itself prints a firewall rule's log prefix, as it would the driver's line."""
        line = f"NVRM: Xid (PCI:{Hardware.gpu_address(index)}): 79, GPU has fallen off the bus. "
        await self.run(f"""
            nft 'add table ip xid; add chain ip xid out {{ type filter hook output priority 0; }}'
            nft 'add rule ip xid out ip daddr 127.0.0.79 icmp type echo-request log prefix "{line}"'
            busybox ping -c 1 127.0.0.79
            nft delete table ip xid
        """)
