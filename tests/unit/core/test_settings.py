import asyncio

import pytest
import structlog

from backstop_core import quantity, settings_file
from backstop_core.errors import BackstopError
from backstop_core.settings import Settings
from backstop_sandbox import waiting
from tests.support.project import ROOT

SHIPPED = ROOT / "deploy/reconciler/settings.yaml"
GOOD = "# tuned\nmode: observe\ndetection:\n  clearAfter: 1h30m  # long\n  xids: {109: failed}\nrecovery:\n"
IN_MAP = "kind: ConfigMap\nmetadata: {name: gpu-backstop}\ndata:\n  config.yaml: |\n" + "".join(
    f"    {line}\n" for line in GOOD.splitlines()
)
FORMS = {
    "bare": GOOD.encode(),
    "CRLF and BOM": GOOD.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": GOOD.encode("utf-16"),
    "document markers": f"---\n{GOOD}---\n".encode(),
    "JSON": b'{"mode": "observe", "detection": {"clearAfter": "90m", "xids": {"109": "failed"}}}',
    "ConfigMap": IN_MAP.encode(),
    "among other objects": f"kind: Namespace\n---\nkind: ConfigMap\nmetadata: {{name: x}}\n---\n{IN_MAP}".encode(),
    "kubectl list": ("kind: List\nitems:\n- " + IN_MAP.replace("\n", "\n  ")).encode(),
}


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_ordinary_files_just_work(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    found = settings_file.load(tmp_path / "file")
    assert (found.mode, found.detection.clear_after, found.detection.xids) == ("observe", 5400, {109: "failed"})


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DEEP = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} {'[' * 52}*a{n - 1}{']' * 52}\n" for n in range(1, 51))
CHAIN = "mode:\n- &a0 {}\n" + "".join(f"- &a{n} {{k: *a{n - 1}}}\n" for n in range(1, 200))
LONG = f"a: &a {'x' * 100_000}\nmode: [{'*a,' * 50_000}]"
LONG_KEY = f"a: &a {{? {'x' * 100_000} : 1}}\nb: &b [*a, *a]\nmode: [{'*b,' * 500}]"
BAD = {
    "detection: {pollIntervall: 5s}": "detection.pollIntervall: unknown key; did you mean detection.pollInterval?",
    "detection: {pollInterval: 5}": "detection.pollInterval: should be a duration with a unit",
    "detection: {pollInterval: 0s}": "should be at least 50ms",
    "detection: {clearAfter: -2m}": "detection.clearAfter: should be a duration",
    "detection: {xids: {109: fatal}}": "detection.xids.109: should be 'info', 'degraded' or 'failed'",
    "detection: {confirmPolls: true}": "detection.confirmPolls: should be a valid integer",
    "breaker: {percent: 150}": "breaker.percent: should be less than or equal to 100",
    "mode: observe\nmode: enforce": "file:2:1: duplicate key 'mode'",
    'mode: "observe\nfence: node': "from line 1",
    "mode: observe\n---\nfence: node": "2 documents",
    "- mode": "settings are keys and values",
    "kind: ConfigMap\nmetadata: {name: gpu-backstop}": "no text under data.config.yaml",
    "kind: ConfigMap\ndata: {mode: observe}": "no text under data.config.yaml",
    "accelerators: []": "accelerators: should not be empty",
    "volcano: {version: 1.12}": "volcano.version: should be a version such as v1.12.1, not 1.12",
    "a: &a [*a]": "the alias *a refers to itself",
    BOMB: "an alias expands to more than",
    DEEP: "file:3:61: the alias *a1 nests too deeply",
    CHAIN: "file:100:12: the alias *a97 nests too deeply",
    LONG: "file:2:1043: aliases expand to more than 34,554,492 characters",
    LONG_KEY: "characters",
    "#" * (2 << 20): "larger than the limit of 1 MiB",
}


@pytest.mark.parametrize(("text", "message"), BAD.items(), ids=list(BAD.values()))
def test_bad_settings_name_the_place_and_cause(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BackstopError) as caught:
        settings_file.load(tmp_path / "file")
    assert str(caught.value).startswith(str(tmp_path / "file"))
    assert message in str(caught.value)


def test_the_shipped_configmap_states_the_defaults_but_only_observes():
    assert settings_file.load(SHIPPED) == Settings(mode="observe")


def test_settings_in_force_can_be_read_back():
    found = settings_file.parse(GOOD, "file")
    assert settings_file.parse(found.model_dump_json(by_alias=True), "dump") == found


async def test_a_bad_edit_keeps_the_last_good_settings(tmp_path):
    file = tmp_path / "file"
    file.write_text("mode: observe")
    live, changes = settings_file.LiveSettings(file), []
    following = asyncio.create_task(live.follow(lambda: changes.append(live.current.fence)))
    with structlog.testing.capture_logs() as logged:
        file.write_text("mode: enforce\nfense: device")
        await waiting.until("the refusal", lambda: logged)
        assert "did you mean fence" in logged[0]["cause"]
        assert (live.current.mode, changes, bool(live.error)) == ("observe", ["node"], True)
        file.write_text("fence: device")
        await waiting.until("the reload", lambda: changes == ["node", "device"] and not live.error)
    following.cancel()


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "668900m", 668900),
        ("cpu", 0.5, 500),
        ("memory", "1.5Gi", 3 << 29),
        ("x", "1e3", 1000),
        ("x", "1E", 10**18),
        ("x", "100m", 1),
    ],
)
def test_quantities(resource, text, amount):
    assert quantity.parse(resource, text) == amount
    assert quantity.parse(resource, quantity.show(resource, amount)) == amount


@pytest.mark.parametrize("text", ["", "8 Gi", "8GB", "1e9999", "Gi"])
def test_bad_quantities(text):
    with pytest.raises(ValueError, match="not a quantity"):
        quantity.parse("memory", text)


def test_a_key_that_the_services_would_not_read_is_checked_with_a_warning(cli):
    result = cli("config", "check", "-", input=IN_MAP.replace("config.yaml", "settings.yaml"))
    assert (result.returncode, "the services read data.config.yaml" in result.stderr) == (0, True)
    assert "mode: observe" in result.stdout
