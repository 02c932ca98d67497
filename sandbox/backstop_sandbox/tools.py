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
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from backstop_core.errors import BackstopError
from backstop_sandbox.processes import ProcessGroup

CONTROL_PLANE = ("kubernetes-server==1.34.3", "kubernetes-client==1.34.3", "etcd==3.4.16")
GO = ("go-nocgo>=1.26,<1.27",)
HELM = "kubernetes-helm==4.2.0"
PYTORCH = "pytorch-cpu==2.14.1"
KUEUE_VERSIONS = ("0.19.2", "0.17.8")
"""The first is the default. Each has a folder here with its go.mod."""
DRIVERS = (535, 550, 570)
"""The generations of NVIDIA's driver that nvml.c can stand for. The last is the default."""
HERE = Path(__file__).parent
OPTIMIZED = ("std", "k8s.io/apimachinery/...", "sigs.k8s.io/json/...", "sigs.k8s.io/structured-merge-diff/...")
"""The Go packages that the programs spend their time in. The rest is not optimized, which compiles much faster."""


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
    uses_c: bool = False


def kueue_build(version: str) -> GoBuild:
    if version not in KUEUE_VERSIONS:
        raise BackstopError(f"the sandbox cannot build Kueue {version!r}; choose {' or '.join(KUEUE_VERSIONS)}")
    files = GoFiles("sigs.k8s.io/kueue", "config/components", ("crd/bases/*.yaml", "webhook/manifests.yaml"))
    return GoBuild(HERE / f"kueue-{version}", {"kueue": "sigs.k8s.io/kueue/cmd/kueue"}, (files,))


VOLCANO = GoBuild(
    HERE / "volcano",
    {name: f"volcano.sh/volcano/cmd/{name}" for name in ("scheduler", "controller-manager", "webhook-manager")},
    (GoFiles("volcano.sh/volcano", "config/crd", ("*/bases/*.yaml",)),),
)
# conda-forge's prometheus package does not have it.
PROMTOOL = GoBuild(
    HERE / "promtool", {"promtool": "github.com/prometheus/prometheus/cmd/promtool"}, tags="remove_all_sd"
)
AMTOOL = GoBuild(HERE / "amtool", {"amtool": "github.com/prometheus/alertmanager/cmd/amtool"})
DEVICE_PLUGIN = GoBuild(
    HERE / "device-plugin", {"plugin": "github.com/NVIDIA/k8s-device-plugin/cmd/nvidia-device-plugin"}, uses_c=True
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


async def install(
    kueue: Path | None = None, kueue_components: Path | None = None, kueue_version: str = KUEUE_VERSIONS[0]
) -> Tools:
    if sys.platform != "linux":
        raise BackstopError("the sandbox runs on Linux only")
    if kueue and not os.access(kueue, os.X_OK):
        raise BackstopError(f"{kueue}: not an executable file")
    for part in ("crd/bases", "webhook/manifests.yaml"):
        if kueue_components and not (kueue_components / part).exists():
            raise BackstopError(f"{kueue_components}: no {part} in it; give Kueue's config/components folder")
    wanted = kueue_build(kueue_version)
    builds = [] if kueue and kueue_components else [wanted]
    _announce({"kubernetes": CONTROL_PLANE}, builds)
    nvml, programs = await build_nvml(), await conda("kubernetes", CONTROL_PLANE)
    if not (kueue and kueue_components):
        folder = await build(wanted)
        kueue, kueue_components = kueue or folder / "kueue", kueue_components or folder / "components"
    return Tools(programs, kueue.absolute(), kueue_components.absolute(), nvml)


async def install_for_tests(kueue_version: str = KUEUE_VERSIONS[0]) -> None:
    packages = {"kubernetes": CONTROL_PLANE, "helm": (HELM,)}
    builds = [kueue_build(kueue_version), VOLCANO, PROMTOOL]
    _announce(packages, builds)
    await build_nvml()
    for name, specs in packages.items():
        await conda(name, specs)
    for what in builds:
        await build(what)


async def helm() -> Path:
    return await conda("helm", (HELM,)) / "helm"


async def pytorch() -> Path:
    """The folder with `torchrun`. The installation takes 2 GB."""
    return await conda("pytorch", (PYTORCH,))


async def promtool() -> Path:
    return await build(PROMTOOL) / "promtool"


async def build_nvml(driver: int = DRIVERS[-1]) -> Path:
    source = HERE / "nvml.c"
    async with cached(f"nvml-r{driver}", source.read_bytes()) as (folder, missing):
        if missing:
            compiler = shutil.which(os.environ.get("CC", "cc"))
            if not compiler:
                raise BackstopError("the sandbox needs a C compiler, and 'cc' is not on PATH")
            name = "libnvidia-ml.so.1"
            command = [
                compiler,
                "-shared",
                "-fPIC",
                f"-DDRIVER={driver}",
                f"-Wl,-soname,{name}",
                "-o",
                name,
                str(source),
            ]
            await run_step("Compiling the simulated NVML", command, folder, dict(os.environ))
    return folder


def _announce(packages: Mapping[str, tuple[str, ...]], builds: list[GoBuild]) -> None:
    """Says what is not in the cache yet, before any of it is fetched."""

    def missing(name: str, key: bytes) -> bool:
        return not (_folder(name, key) / ".done").exists()

    fetch = [spec for name, specs in packages.items() if missing(name, _conda_key(specs)) for spec in specs]
    compile_ = [what.source.name for what in builds if missing(what.source.name, _build_key(what))]
    if fetch or compile_:
        say(f"The first run needs the network. It keeps these in {cache_dir()}:")
    if fetch:
        say(f"  fetched from conda-forge: {', '.join(fetch)}")
    if compile_:
        say(f"  compiled from Go modules, 2 to 4 minutes each on two cores: {', '.join(compile_)}")


def _folder(name: str, key: bytes) -> Path:
    return cache_dir() / f"{name}-{hashlib.sha256(key).hexdigest()[:12]}"


def _conda_key(specs: tuple[str, ...]) -> bytes:
    return " ".join(specs).encode()


def _build_key(what: GoBuild) -> bytes:
    return b"".join(file.read_bytes() for file in (what.source / "go.sum", *sorted(what.source.rglob("*.go"))))


@contextlib.asynccontextmanager
async def cached(name: str, key: bytes) -> AsyncIterator[tuple[Path, bool]]:
    """Yields a locked cache folder and whether it must be filled. An interrupted fill starts afresh."""
    folder = _folder(name, key)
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


async def conda(name: str, specs: tuple[str, ...]) -> Path:
    """The folder with the programs of these packages."""
    async with cached(name, _conda_key(specs)) as (prefix, missing):
        if missing:
            await conda_install(specs, prefix)
    return prefix / "bin"


async def conda_install(specs: tuple[str, ...], prefix: Path) -> None:
    import rattler

    say(f"Installing {', '.join(specs)} from conda-forge")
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
    async with cached(what.source.name, _build_key(what)) as (folder, missing):
        if missing:
            await _compile(what, folder)
    return folder


async def _compile(what: GoBuild, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        source = shutil.copytree(what.source, scratch / "source")
        go = str(await conda("go", GO) / "go")
        env = {
            "GOMODCACHE": str(scratch / "modules"),
            "GOCACHE": str(scratch / "build"),
            **{key: value for key, value in os.environ.items() if key != "GOROOT"},
            "GOPATH": str(scratch / "path"),
            "GOFLAGS": f"-modcacherw -buildvcs=false -trimpath -tags={what.tags}",
            "GOTOOLCHAIN": "local",
            "GOWORK": "off",
            "CGO_ENABLED": str(int(what.uses_c)),
            "CC": os.environ.get("CC", "cc"),
            "CGO_CFLAGS": "-w",
            # The compiler otherwise spends a quarter of its time collecting garbage.
            "GOGC": "400",
            "GOMEMLIMIT": "1500MiB",
        }
        fetch = [go, "list", "-deps", "-f", "package {{.ImportPath}}", *what.programs.values()]
        listed = await run_step(f"Fetching the Go modules of {what.source.name}", fetch, source, env)
        total = sum(line.startswith("package ") for line in listed)
        flags = ["-gcflags=all=-dwarf=false -N -l", *(f"-gcflags={part}=-dwarf=false" for part in OPTIMIZED)]
        compiled: list[str] = []
        # One at a time, since Go would name the programs of two packages that end in /cmd alike.
        for program, package in what.programs.items():
            # With -v, Go prints one line for each package that it compiles.
            command = [go, "build", "-v", *flags, "-ldflags=-s -w", "-o", str(scratch / program), package]
            compiled.extend(
                await run_step(
                    f"Compiling {program}",
                    command,
                    source,
                    env,
                    lambda done: f"{len(compiled) + done} of {total} packages",
                )
            )
            (scratch / program).rename(folder / program)
        for files in what.files:
            find = [go, "list", "-m", "-f", "{{.Dir}}", files.module]
            root = Path((await run_step(f"Reading the files of {files.module}", find, source, env))[-1], files.root)
            for file in (file for pattern in files.patterns for file in root.glob(pattern)):
                target = folder / files.into / file.relative_to(root)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)


async def run_step(
    what: str,
    command: list[str],
    cwd: Path,
    env: dict[str, str],
    progress: Callable[[int], str] = lambda _: "still working",
) -> list[str]:
    """Runs one step and returns its output. `progress` puts the number of lines so far into words."""
    say(what)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as logs:
        async with ProcessGroup(Path(logs)) as group:
            process = await group.start("step", command, env, cwd)

            def output() -> list[str]:
                return group.log("step").read_text(errors="replace").splitlines()

            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(20):
                        await process.wait()
                    break
                say(f"  {progress(len(output()))}, {time.monotonic() - started:.0f} s")
            if process.returncode:
                raise BackstopError(f"{what} failed:\n{group.tail('step')}")
            return output()


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
