"""Kubeconfigs are read as kubectl reads them. The servers and plugins are the tests' own."""

import asyncio
import base64
import contextlib
import json
import os
import ssl
import time
from datetime import datetime

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from backstop_core import credentials
from backstop_core import kube as transport
from backstop_core.errors import BackstopError
from backstop_core.kube import ApiError, Kube
from backstop_core.text import timestamp
from tests.support.stub_kube import until

V1 = "client.authentication.k8s.io/v1"


@pytest.fixture(autouse=True)
def _no_ambient_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class Site:
    """A server that is both the API server and an OIDC issuer, and a folder for kubeconfigs and plugins."""

    def __init__(self, folder):
        self.folder, self.host, self.seen, self.status = folder, "", [], 200
        self.refreshes, self.issued = [], {}

    async def handle(self, request):
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": f"{self.host}/token"})
        if request.path == "/token":
            self.refreshes.append((request.headers.get("Authorization"), dict(await request.post())))
            return web.json_response(self.issued)
        self.seen.append(request.headers)
        return web.json_response({"peer": str(request.transport.get_extra_info("peercert"))}, status=self.status)

    @contextlib.asynccontextmanager
    async def serving(self, tls=None):
        application = web.Application()
        application.router.add_route("*", "/{path:.*}", self.handle)
        server = Server(application, host="127.0.0.1")
        await server.start_server(ssl=tls)
        self.host = f"{'https' if tls else 'http'}://127.0.0.1:{server.port}"
        try:
            yield self
        finally:
            await server.close()

    def config(self, user, name="x", **cluster):
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": self.host, **cluster}}],
            "users": [{"name": name, "user": user}],
        }
        (self.folder / name).write_text(json.dumps(config))
        return self.folder / name

    def plugin(self, script, **spec):
        (file := self.folder / "plugin").write_text(f'#!/bin/sh\ncd "{self.folder}"\n{script}\n')
        file.chmod(0o700)
        return {"exec": {"apiVersion": V1, "command": str(file), "args": None, "env": None, **spec}}

    async def token_sent(self, user, **cluster):
        async with await Kube.connect(self.config(user, **cluster)) as kube:
            await kube.get("/")
        return self.seen[-1].get("Authorization")


@pytest.fixture
async def site(tmp_path):
    async with Site(tmp_path).serving() as made:
        yield made


def prints(api_version=V1, **status):
    return f"cat <<'END'\n{json.dumps({'apiVersion': api_version, 'kind': 'ExecCredential', 'status': status})}\nEND"


async def test_impersonation_goes_with_requests_and_watches(site):
    extra = {"example.com/team": ["a", "b"], "100%": ["c"]}
    user = {"token": "t", "as": "zoë", "as-uid": "7", "as-groups": ["one", "two"], "as-user-extra": extra}
    async with await Kube.connect(site.config(user)) as kube:
        await kube.writing_while(lambda: True).patch("/", {})
        async with kube.lines("/", {"watch": "true"}, "application/json", 5):
            pass
    wanted = [
        ("Impersonate-User", "zoë"),
        ("Impersonate-Uid", "7"),
        ("Impersonate-Group", "one"),
        ("Impersonate-Group", "two"),
        ("Impersonate-Extra-example.com%2Fteam", "a"),
        ("Impersonate-Extra-example.com%2Fteam", "b"),
        ("Impersonate-Extra-100%25", "c"),
    ]
    assert [[pair for pair in sent.items() if pair[0].startswith("Imp")] for sent in site.seen] == [wanted] * 2


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        ({"as-groups": ["readers"]}, "need a user to impersonate"),
        ({"as": "a", "as-groups": "readers"}, "user x: Expected `array`.*as-groups"),
        ({"as": "a\nb"}, "control character"),
        ({"exec": {"apiVersion": V1}}, "user x: .*`command`"),
        ({"auth-provider": {"name": "azure"}}, "auth-provider azure is not supported"),
    ],
    ids=str,
)
async def test_a_user_that_cannot_be_honoured_is_refused(site, user, cause):
    with pytest.raises(BackstopError, match=f"^{site.folder}/x: .*{cause}"):
        await site.token_sent(user)


async def test_a_plugins_prompt_is_shown_while_it_waits(site, capfd):
    os.mkfifo(site.folder / "login")
    login, shown = os.open(site.folder / "login", os.O_RDWR), []
    user = site.plugin(f"echo Enter the code ABCD >&2; read done < login; {prints(token='t')}")
    sending = asyncio.create_task(site.token_sent(user))
    try:
        await until("the prompt", lambda: shown.append(capfd.readouterr().err) or "ABCD" in "".join(shown))
    finally:
        os.write(login, b"\n")
        token = await sending
        os.close(login)
    assert token == "Bearer t"


async def test_a_plugin_that_never_answers_is_given_up(site, monkeypatch):
    monkeypatch.setattr(transport, "LOGIN_SECONDS", 0.2)
    os.mkfifo(site.folder / "login")
    with pytest.raises(BackstopError, match=r"gave no answer within 0\.2s"):
        await site.token_sent(site.plugin("read done < login"))


@contextlib.contextmanager
def typing(text):
    """Makes standard input a terminal, with this text waiting."""
    (keyboard, terminal), before = os.openpty(), os.dup(0)
    os.write(keyboard, text)
    os.dup2(terminal, 0)
    try:
        yield
    finally:
        os.dup2(before, 0)
        for descriptor in (keyboard, terminal, before):
            os.close(descriptor)


@pytest.mark.parametrize(
    ("mode", "typed"), [("Always", "1234"), ("IfAvailable", "1234"), (None, "1234"), ("Never", "")]
)
async def test_only_an_interactive_plugin_gets_the_terminal(site, mode, typed):
    script = f'read pin; printf %s "$pin" > pin; printf %s "$KUBERNETES_EXEC_INFO" > info; {prints(token="t")}'
    with typing(b"1234\n"):
        await site.token_sent(site.plugin(script, interactiveMode=mode))
    told = json.loads((site.folder / "info").read_text())["spec"]
    assert ((site.folder / "pin").read_text(), told) == (typed, {"interactive": bool(typed)})


FAILURES = {
    "missing": ("", {"command": "./absent", "installHint": "Install\nit"}, "absent cannot be run: No such.*Install it"),
    "failing": ("exit 3", {}, "failed with exit status 3"),
    "chatty": ("echo secret", {}, "printed no ExecCredential"),
    "empty": (prints(), {}, "neither a token nor a certificate"),
    "keyless": (prints(clientCertificateData="c"), {}, "only one of a certificate and its key"),
    "garbled": (prints(clientCertificateData="c", clientKeyData="k"), {}, "certificate and key cannot be used"),
    "two lines": (prints(token="secret\nb"), {}, "control character"),
    "another version": (prints(f"{V1}beta1", token="secret"), {}, "answered in .*v1beta1"),
    "no terminal": (prints(token="t"), {"interactiveMode": "Always"}, "not a terminal"),
}


@pytest.mark.parametrize(("script", "spec", "cause"), FAILURES.values(), ids=FAILURES)
async def test_a_plugin_that_fails_is_an_error_and_nothing_is_sent(site, monkeypatch, script, spec, cause):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    with pytest.raises(BackstopError, match=cause) as caught:
        await site.token_sent(site.plugin(script, **spec))
    assert (site.seen, "secret" in str(caught.value)) == ([], False)


async def test_a_plugin_that_fails_at_renewal_is_an_error_each_time(site, monkeypatch, capfd):
    user = site.plugin(prints(token="old", expirationTimestamp=timestamp(time.time() - 1)))
    async with await Kube.connect(site.config(user)) as kube:
        site.plugin("echo Your session is over >&2; exit 1")
        for _ in range(2):
            with pytest.raises(ApiError, match=r"cannot renew.*exit status 1"):
                await kube.get("/")
        assert (site.seen, capfd.readouterr().err) == ([], "Your session is over\n")
        site.plugin(prints(token="new"))
        monkeypatch.setattr(kube._renewal, "_rests_until", 0)
        await kube.get("/")
    assert site.seen[0]["Authorization"] == "Bearer new"


async def test_a_refusal_also_says_why_the_renewal_failed(site):
    async with await Kube.connect(site.config(site.plugin(prints(token="old")))) as kube:
        site.plugin("exit 1")
        site.status = 401
        with pytest.raises(ApiError, match="exit status 1") as caught:
            await kube.get("/")
    assert (caught.value.status, len(site.seen)) == (401, 1)


async def test_a_token_that_still_holds_outlasts_a_failed_renewal(monkeypatch):
    async def broken(_):
        tries.append(1)
        raise OSError("broken")

    tries, now = [], time.time()
    renewal = credentials.Renewal(broken, credentials.Credential("Bearer old", now + 3600))
    monkeypatch.setattr(time, "time", lambda: now + 3590)
    assert (await renewal.authorization(), tries) == ("Bearer old", [1])


async def test_a_relative_command_starts_from_the_kubeconfigs_folder(site):
    assert await site.token_sent(site.plugin(prints(token="t"), command="./plugin")) == "Bearer t"


async def test_a_plugin_gets_the_cluster_its_arguments_and_its_variables(site):
    (site.folder / "ca").write_text("authority")
    script = f'printf %s "$KUBERNETES_EXEC_INFO" > info; printf %s "$1 $TEAM" > given; {prints(token="t")}'
    user = site.plugin(script, provideClusterInfo=True, args=["a b"], env=[{"name": "TEAM", "value": "ml"}])
    extensions = [
        {"name": "other", "extension": 1},
        {"name": "client.authentication.k8s.io/exec", "extension": {"a": 1}},
    ]
    await site.token_sent(user, extensions=extensions, **{"certificate-authority": "ca"})
    authority = base64.b64encode(b"authority").decode()
    wanted = {"server": site.host, "certificate-authority-data": authority, "config": {"a": 1}}
    assert json.loads((site.folder / "info").read_text())["spec"]["cluster"] == wanted
    assert (site.folder / "given").read_text() == "a b ml"


async def test_a_plugins_certificate_is_presented(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=ada")
    start, end = (datetime(year, 1, 1) for year in (2020, 2120))
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    public = made.public_bytes(pem).decode()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()
    (tmp_path / "pair").write_text(public + private)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "pair")
    tls.load_verify_locations(cadata=public)
    tls.verify_mode = ssl.CERT_REQUIRED
    async with Site(tmp_path).serving(tls) as site:
        user = site.plugin(prints(clientCertificateData=public, clientKeyData=private))
        async with await Kube.connect(site.config(user, **{"insecure-skip-tls-verify": True})) as kube:
            assert "ada" in (await kube.get("/"))["peer"]
        # No one has vouched for this server, so as an OIDC issuer it gets no refresh token.
        with pytest.raises(BackstopError, match="CERTIFICATE_VERIFY_FAILED"):
            await site.token_sent(oidc(site, jwt(0), **{"refresh-token": "r"}))


async def test_a_stated_token_goes_before_a_plugin(site):
    assert await site.token_sent({"token": "stated", **site.plugin(prints(token="t"))}) == "Bearer stated"


async def test_a_tokens_file_may_end_with_a_newline_and_is_read_again(site):
    (site.folder / "token").write_text("old\n")
    async with await Kube.connect(site.config({"tokenFile": "token"})) as kube:
        (site.folder / "token").write_text("new\n")
        site.status = 401
        with pytest.raises(ApiError):
            await kube.get("/")
    assert [sent["Authorization"] for sent in site.seen] == ["Bearer old", "Bearer new"]


async def test_the_first_of_several_files_chooses_the_context(site, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(site.config({"token": name}, name)) for name in "ab"))
    async with await Kube.connect() as kube:
        await kube.get("/")
    assert site.seen[0]["Authorization"] == "Bearer a"


@pytest.mark.parametrize("place", ["proxy-url", "HTTP_PROXY"])
async def test_a_socks_proxy_is_refused_by_name(site, monkeypatch, place):
    url = site.host.replace("http://", "socks5://ada:secret@")
    if place == "HTTP_PROXY":
        monkeypatch.setenv(place, url)
    with pytest.raises(BackstopError, match=f"{place}: a socks5 proxy is not supported") as caught:
        await site.token_sent({"token": "t"}, **({place: url} if place == "proxy-url" else {}))
    assert "secret" not in str(caught.value)


async def test_a_socks_proxy_that_is_bypassed_does_no_harm(site, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", site.host.replace("http", "socks5"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert await site.token_sent({"token": "t"}) == "Bearer t"


def jwt(expires):
    payload = base64.urlsafe_b64encode(json.dumps({"sub": "???>>>???", "exp": expires}).encode()).decode().rstrip("=")
    assert {"-", "_"} <= set(payload)
    return f"head.{payload}.signature"


def oidc(site, token, **config):
    stated = {"id-token": token, "idp-issuer-url": site.host, "client-id": "id", **config}
    return {"auth-provider": {"name": "oidc", "config": stated}}


async def test_an_oidc_token_is_used_as_it_is(site):
    token = jwt(4_000_000_000)
    assert await site.token_sent(oidc(site, token)) == f"Bearer {token}"


async def test_an_expired_oidc_token_is_refreshed(site):
    site.issued = {"id_token": jwt(4_000_000_000)}
    sent = await site.token_sent(oidc(site, jwt(0), **{"refresh-token": "r", "client-secret": "s"}))
    assert sent == f"Bearer {site.issued['id_token']}"
    assert site.refreshes == [("Basic aWQ6cw==", {"grant_type": "refresh_token", "refresh_token": "r"})]


@pytest.mark.parametrize(("config", "cause"), [({}, "no refresh-token"), ({"refresh-token": "r"}, "has no id_token")])
async def test_an_oidc_token_that_cannot_be_refreshed_is_an_error(site, config, cause):
    with pytest.raises(BackstopError, match=cause):
        await site.token_sent(oidc(site, jwt(0), **config))
