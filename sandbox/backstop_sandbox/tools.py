"""Installs the programs that the sandbox runs into the user's cache, once."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from backstop_core.errors import BackstopError
from backstop_sandbox.processes import ProcessGroup

CONTROL_PLANE = ("kubernetes-server==1.34.3", "kubernetes-client==1.34.3", "etcd==3.4.16")
GO = ("go-nocgo>=1.25,<1.27",)
HELM = "kubernetes-helm==4.2.0"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class GoFiles:
    """What matches the patterns under a module's folder `root` is copied to the build's folder `into`."""

    module: str
    root: str
    patterns: tuple[str, ...]
    into: str = "components"


@dataclass(frozen=True)
class GoBuild:
    source: Path
    """The folder of the go.mod that pins everything."""
    programs: Mapping[str, str]
    """The package of each."""
    files: tuple[GoFiles, ...] = ()
    tags: str = ""


KUEUE = GoBuild(
    HERE / "kueue",
    {"kueue": "sigs.k8s.io/kueue/cmd/kueue"},
    (GoFiles("sigs.k8s.io/kueue", "config/components", ("crd/bases/*.yaml", "webhook/manifests.yaml")),),
)
VOLCANO = GoBuild(
    HERE / "volcano",
    {name: f"volcano.sh/volcano/cmd/{name}" for name in ("scheduler", "controller-manager", "webhook-manager")},
    (GoFiles("volcano.sh/volcano", "config/crd", ("*/bases/*.yaml",)),),
)
# conda-forge's prometheus package does not have it.
PROMTOOL = GoBuild(
    HERE / "promtool", {"promtool": "github.com/prometheus/prometheus/cmd/promtool"}, tags="remove_all_sd"
)


@dataclass(frozen=True)
class Tools:
    bin: Path
    kueue: Path
    kueue_components: Path
    """Laid out as Kueue's config/components: crd/bases and webhook/manifests.yaml."""
    nvml: Path
    """The folder of the simulated libnvidia-ml.so.1."""


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpu-backstop"


async def install(kueue: Path | None = None, kueue_components: Path | None = None) -> Tools:
    if sys.platform != "linux":
        raise BackstopError("the sandbox runs on Linux only")
    if kueue and not os.access(kueue, os.X_OK):
        raise BackstopError(f"{kueue}: not an executable file")
    for part in ("crd/bases", "webhook/manifests.yaml"):
        if kueue_components and not (kueue_components / part).exists():
            raise BackstopError(f"{kueue_components}: no {part} in it; give Kueue's config/components folder")
    nvml = await build_nvml()
    async with _entry("kubernetes", " ".join(CONTROL_PLANE).encode()) as (prefix, missing):
        if missing:
            await conda_install(CONTROL_PLANE, prefix)
    if not (kueue and kueue_components):
        folder = await build(KUEUE)
        kueue, kueue_components = kueue or folder / "kueue", kueue_components or folder / "components"
    return Tools(prefix / "bin", kueue.absolute(), kueue_components.absolute(), nvml)


async def helm() -> Path:
    async with _entry("helm", HELM.encode()) as (prefix, missing):
        if missing:
            await conda_install((HELM,), prefix)
    return prefix / "bin" / "helm"


async def promtool() -> Path:
    return await build(PROMTOOL) / "promtool"


async def build_nvml() -> Path:
    source = HERE / "nvml.c"
    async with _entry("nvml", source.read_bytes()) as (folder, missing):
        if missing:
            compiler = shutil.which(os.environ.get("CC", "cc"))
            if not compiler:
                raise BackstopError("the sandbox needs a C compiler, and 'cc' is not on PATH")
            name = "libnvidia-ml.so.1"
            command = [compiler, "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, str(source)]
            await _run("Compiling the simulated NVML", command, folder, dict(os.environ))
    return folder


@contextlib.asynccontextmanager
async def _entry(name: str, key: bytes) -> AsyncIterator[tuple[Path, bool]]:
    """Yields a locked cache folder and whether it must be filled. An interrupted fill starts afresh."""
    folder = cache_dir() / f"{name}-{hashlib.sha256(key).hexdigest()[:12]}"
    done = folder / ".done"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = folder.with_suffix(".lock").open("w")
    except OSError as error:
        raise BackstopError(f"{folder.parent}: {error.strerror}; set XDG_CACHE_HOME elsewhere") from error
    with lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await asyncio.sleep(0.2)
        missing = not done.exists()
        if missing:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        yield folder, missing
        done.touch()


async def conda_install(specs: tuple[str, ...], prefix: Path) -> None:
    import rattler

    _say(f"Installing {', '.join(specs)} from conda-forge")
    with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:
        try:
            records = await rattler.solve(
                ["conda-forge"],
                specs,
                gateway=rattler.Gateway(cache_dir=Path(scratch, "index")),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(
                records, prefix, cache_dir=Path(scratch, "packages"), show_progress=sys.stderr.isatty()
            )
        except Exception as error:  # rattler's errors share no base class
            raise BackstopError(
                f"cannot install {', '.join(specs)} from conda-forge; the first run needs the network "
                f"({str(error).splitlines()[0]})"
            ) from error


async def build(what: GoBuild) -> Path:
    key = b"".join(file.read_bytes() for file in (what.source / "go.sum", *sorted(what.source.rglob("*.go"))))
    async with _entry(what.source.name, key) as (folder, missing):
        if missing:
            await _compile(what, folder)
    return folder


async def _compile(what: GoBuild, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        await conda_install(GO, scratch / "go")
        source = shutil.copytree(what.source, scratch / "source")
        go = str(scratch / "go" / "bin" / "go")
        env = {
            "GOMODCACHE": str(scratch / "modules"),
            "GOCACHE": str(scratch / "build"),
            **{key: value for key, value in os.environ.items() if key != "GOROOT"},
            "GOPATH": str(scratch / "path"),
            "GOFLAGS": f"-modcacherw -buildvcs=false -trimpath -tags={what.tags}",
            "GOTOOLCHAIN": "local",
            "GOWORK": "off",
            "CGO_ENABLED": "0",
        }
        fetch = [go, "list", "-deps", *what.programs.values()]
        await _run(f"Fetching the Go modules of {what.source.name} (needs the network)", fetch, source, env)
        for program, package in what.programs.items():
            command = [go, "build", "-gcflags=all=-dwarf=false", "-ldflags=-s -w", "-o", str(folder / program), package]
            await _run(f"Compiling {program} (up to 10 minutes on two cores, once)", command, source, env)
        for files in what.files:
            find = [go, "list", "-m", "-f", "{{.Dir}}", files.module]
            root = Path(await _run(f"Reading the files of {files.module}", find, source, env), files.root)
            for file in (file for pattern in files.patterns for file in root.glob(pattern)):
                target = folder / files.into / file.relative_to(root)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)


async def _run(what: str, command: list[str], cwd: Path, env: dict[str, str]) -> str:
    """Runs one step and returns the last line that it printed."""
    _say(what)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as logs:
        async with ProcessGroup(Path(logs)) as group:
            process = await group.start("step", command, env, cwd)
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), 30)
                    break
                _say(f"  still working, {time.monotonic() - started:.0f} s")
            if process.returncode:
                raise BackstopError(f"{what} failed:\n{group.tail('step')}")
            return group.tail("step", lines=1)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


async def install_for_tests() -> None:
    await install()
    await build(VOLCANO)
    await helm()
    await promtool()
