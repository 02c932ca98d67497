"""`doctor -f`, with good files and bad."""

import json

import pytest
import yaml

from backstop_core.errors import BackstopError
from backstop_reconciler.cluster.inputs import files
from backstop_sandbox.objects import cohort, queue
from tests.support.doctor import cases

ITEMS = json.loads(json.dumps(cases.BLOCKED["tight"].dump()))
GOOD = yaml.safe_dump_all(ITEMS, sort_keys=False)
UNRELATED = (
    "apiVersion: v1\nkind: Service\nmetadata: {name: web}\n---\n- just\n- a list\n---\nvalues: {a: 1}\n---\n"
    "apiVersion: example.com/v1\nkind: Workload\nmetadata: {name: theirs}\nspec: 7\n---\n"
)
VARIANTS = {
    "CRLF and BOM": b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").encode(),
    "UTF-16": GOOD.encode("utf-16"),
    "comments and empty documents": f"# it's a note\n---\n---\n{GOOD}---\n".encode(),
    "key order": yaml.safe_dump_all(reversed(ITEMS), sort_keys=True).encode(),
    "a kubectl list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": ITEMS}).encode(),
    "JSON objects in a row": "\n".join(json.dumps(item, indent="\t") for item in ITEMS).encode(),
    "unrelated objects": (UNRELATED + GOOD).encode(),
    "nulls": GOOD.replace("metadata:\n", "metadata:\n  labels: null\n  creationTimestamp: null\n").encode(),
}


def test_ordinary_variants_give_the_same_result(cli, tmp_path):
    (tmp_path / "folder" / "below").mkdir(parents=True)
    (tmp_path / "folder" / "below" / "good.yml").write_text(GOOD)
    (tmp_path / "folder" / "notes.txt").write_text('"')
    result = cli("doctor", "-f", tmp_path / "folder", "-o", "json")
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert report["findings"][0].keys() >= {"code", "severity", "object", "message", "fix"}
    assert report["pending"][0].keys() == {"workload", "outcome", "victims", "reasons"}
    assert json.loads(cli("doctor", "-f", "-", "-o", "json", input=GOOD).stdout) == report

    def read(path):
        return files.collect([path], "default").found

    for name, data in VARIANTS.items():
        (tmp_path / "variant").write_bytes(data)
        assert read(tmp_path / "variant") == read(tmp_path / "folder"), name


BOMB = "a: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
ONE = yaml.safe_dump(queue("q", 8)[0], sort_keys=False)
BAD = {
    "lost indentation": ("\n".join(line.strip() for line in GOOD.splitlines()), r"file:\d+.*indentation"),
    "flat but valid": (
        "apiVersion: kueue.x-k8s.io/v1beta2\nkind: Cohort\nmetadata:\nname: a\n",
        "file:1: .*indentation",
    ),
    "a spec at the top": (ONE.replace("\n  cohortName", "\ncohortName"), r"file:\d+.*indentation"),
    "unclosed quote": (ONE.replace("name: q", 'name: "q'), "file:.*line 4"),
    "unclosed quote before another": (ONE.replace("name: q", 'name: "q') + 'a: "b"\n', "file:.*quote on line 4"),
    "bad quantity": (
        ONE.replace("256", "8 GB"),
        r"file:1: ClusterQueue q: spec\..*resources\[0\].nominalQuota: '8 GB' is not",
    ),
    "wrong type": (
        ONE.replace("cohortName: all", "cohortName: [all]"),
        "file:1: ClusterQueue q: spec.cohortName: expected",
    ),
    "cohort cycle": (
        yaml.safe_dump_all([cohort("a", parentName="b"), cohort("b", parentName="a")]),
        r"file:\d+: .*b -> a -> b",
    ),
    "pasted": (ONE.replace("kind: ", "kind:\xa0"), "line 2 has a no-break space"),
    "empty": ("# nothing\n", "file: the file is empty"),
    "alias bomb": (BOMB, r"file:\d+:\d+: an alias expands"),
    "deep": ("[" * 100_000, r"file:1:\d+: .*nest"),
    "binary": ("a: b\n\0\1", "file:2: a control character"),
    "cut JSON": ('{"kind": "List", "items": [', "file:"),
}


@pytest.mark.parametrize(("text", "message"), BAD.values(), ids=BAD)
def test_bad_input_names_file_place_and_cause(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BackstopError, match=message):
        files.collect([tmp_path / "file"], "default").subject(live=False)


@pytest.mark.parametrize("text", [BOMB, UNRELATED, None], ids=["bomb", "nothing to judge", "no such file"])
def test_bad_input_is_one_line_and_exit_2(cli, tmp_path, text):
    if text:
        (tmp_path / "file").write_text(text)
    result = cli("doctor", "-f", tmp_path / "file")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert str(tmp_path / "file") in result.stderr


def test_text_has_no_escapes_and_a_sound_set_up_exits_0(cli, tmp_path):
    (tmp_path / "file").write_text(json.dumps(cases.sound()).replace("waiting", "[red]wait\\u001b[2J"))
    result = cli("doctor", "-f", tmp_path / "file")
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "No problem found")
    assert "default/[red]wait?[2J" in result.stdout
    assert "\x1b" not in result.stdout


def test_no_cluster_is_one_clear_message(cli):
    for command in (["doctor"], ["status"], ["explain", "job"], ["drill", "node"]):
        result = cli(*command)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert ".kube/config" in result.stderr


HOSTILE = {
    "nests too deeply": "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2600)),
    "aliases expand to more than": f"a: &a {'x' * 100_000}\nb: [{'*a,' * 50_000}]",
}


@pytest.mark.parametrize("cause", HOSTILE)
def test_hostile_yaml_is_refused_in_little_memory(cli, cause):
    result = cli("doctor", "-f", "-", input=HOSTILE[cause], max_mib=512)
    assert (result.returncode, cause in result.stderr) == (2, True)
