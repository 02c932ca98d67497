"""What the guest is made of: a Debian root, and our images. Each is built once and kept in the sandbox's cache."""

import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from hashlib import sha256
from pathlib import Path

from backstop_sandbox import tools
from tests.support.project import ROOT

RELEASE = "deb8ea0"
SERVICES = ("agent", "reconciler")
PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "mmdebstrap": "mmdebstrap",
    "buildah": "buildah",
    "mke2fs": "e2fsprogs",
    "git": "git",
    "cc": "gcc",
}
"""With the Debian package of each."""
GUEST = "linux-image-cloud-amd64,systemd-sysv,udev,dbus,kmod,mount,containerd,runc,containernetworking-plugins,iproute2"
GUEST += ",nftables,busybox-static"
BASE = "python3,python3-pip,python3-venv,libstdc++6"
"""Debian's Python stands in for python:3.11-slim, so that no image registry is needed."""
IN_IMAGES = ("agent", "cli", "core", "proto", "reconciler", "requirements", "pyproject.toml", "Dockerfile.*")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


def missing():
    """The prerequisites that this machine lacks, in words."""
    found = [f"{name} (Debian's {package})" for name, package in PROGRAMS.items() if not shutil.which(name)]
    found += ["root, to unpack Debian and build the images"] * bool(os.geteuid())
    return found + ["an x86-64 machine"] * (os.uname().machine != "x86_64")


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


async def debian(name, packages):
    async with tools.cached(f"debian-{name}", packages.encode()) as (folder, is_missing):
        if is_missing:
            # With nothing of this machine mounted in it, a package's scripts cannot reach its services.
            command = ["mmdebstrap", "--mode=root", "--skip=chroot/mount", "--variant=essential"]
            command += [f"--include={packages}", "bookworm", str(folder / "root")]
            await tools.run_step(f"Unpacking Debian for the {name}", command, folder, dict(os.environ))
    return folder / "root"


async def released_source():
    async with tools.cached("source", RELEASE.encode()) as (folder, is_missing):
        if is_missing:
            subprocess.run(["tar", "-x", "-C", folder], input=git("archive", RELEASE), check=True)
    return folder


async def images(released=False):
    """A folder with each service's files, and beside those its configuration, as `make images` builds them."""
    source, base = await released_source() if released else ROOT, await debian("images", BASE)
    files = () if released else git("ls-files", "-co", "--exclude-standard", *IN_IMAGES).decode().split()
    key = b"".join((ROOT / file).read_bytes() for file in files if (ROOT / file).exists())
    name = "images-released" if released else "images-current"
    async with tools.cached(name, key) as (folder, is_missing):
        if is_missing:
            for older in set(folder.parent.glob(f"{name}-*/")) - {folder}:
                shutil.rmtree(older)
            with tempfile.TemporaryDirectory(dir=folder) as store:
                await _build(source, base, folder, store)
    return folder


async def _build(source, base, folder, store):
    buildah = ["buildah", f"--root={store}/images", f"--runroot={store}/run", "--storage-driver=vfs"]

    def ask(*arguments):
        return subprocess.run([*buildah, *arguments], capture_output=True, text=True, check=True).stdout.strip()

    ask("from", "--name=base", "scratch")
    ask("copy", "base", base, "/")
    # So that pip trusts what this machine trusts, such as a mirror.
    ask("copy", "base", CERTIFICATES, CERTIFICATES)
    ask("config", f"--env=PIP_CERT={CERTIFICATES}", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "base")
    ask("commit", "--rm", "base", "base")
    make = ["make", f"--file={ROOT / 'Makefile'}", "images", f"BUILDER={' '.join(buildah)}", "BASE=base", "TAG=rig"]
    await tools.run_step(
        f"Building the images of {source.name}", make, source, os.environ | {"BUILDAH_ISOLATION": "chroot"}
    )
    for service in SERVICES:
        image = f"gpu-backstop-{service}:rig"
        (folder / f"{service}.json").write_text(json.dumps(json.loads(ask("inspect", image))["OCIv1"]["config"]))
        Path(ask("mount", ask("from", image))).rename(folder / service)


def stand_in(archive, image, marker, config):
    """An OCI archive whose one layer has only a marker file.

    Under emulation containerd takes many minutes to unpack a real layer. So the guest imports this, and then moves
    the image's files to where the marker has landed.
    """
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def tar(entries):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as made:
            for path, data in entries.items():
                (entry := tarfile.TarInfo(path)).size = len(data)
                made.addfile(entry, io.BytesIO(data))
        return packed.getvalue()

    def blob(kind, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        files[f"blobs/sha256/{(digest := sha256(data).hexdigest())}"] = data
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    layer = blob("layer.v1.tar", tar({marker: b""}))
    rootfs = {"type": "layers", "diff_ids": [layer["digest"]]}
    about = blob("config.v1+json", {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs})
    manifest = blob("manifest.v1+json", {"schemaVersion": 2, "config": about, "layers": [layer]})
    manifest["annotations"] = {"io.containerd.image.name": f"docker.io/library/{image}"}
    files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [manifest]}).encode()
    archive.write_bytes(tar(files))
