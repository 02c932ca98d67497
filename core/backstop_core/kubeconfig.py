"""The parts of a kubeconfig that the client library ignores, or reads otherwise than kubectl does."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec

from backstop_core.errors import BackstopError

T = TypeVar("T")
_IN_HEADER_NAMES = "!#$&'*+-.^_`|~"
"""What the name of a header may hold beside letters and digits. The API server unescapes the rest."""


class Variable(msgspec.Struct, frozen=True):
    name: str
    value: str = ""


class Exec(msgspec.Struct, frozen=True, rename="camel"):
    command: str
    api_version: str
    args: tuple[str, ...] | None = None
    env: tuple[Variable, ...] | None = None
    install_hint: str | None = None
    provide_cluster_info: bool | None = None
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] | None = None


class AuthProvider(msgspec.Struct, frozen=True):
    name: str
    config: dict[str, Any] | None = None


class User(msgspec.Struct, frozen=True, rename="kebab"):
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    client_certificate: str = ""
    client_certificate_data: str = ""

    @property
    def plugin(self) -> Exec | None:
        """kubectl runs no plugin for a user who has other credentials."""
        stated = (self.token, self.token_file, self.username, self.client_certificate, self.client_certificate_data)
        return None if any(stated) else self.exec


class Extension(msgspec.Struct, frozen=True):
    name: str
    extension: Any = None


class Cluster(msgspec.Struct, frozen=True, rename="kebab"):
    server: str
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: tuple[Extension, ...] = ()


def read(entry: Mapping[str, Any], shape: type[T], place: str) -> T:
    """A key with no value counts as absent."""
    try:
        return msgspec.convert({key: value for key, value in entry.items() if value is not None}, shape)
    except msgspec.ValidationError as error:
        raise BackstopError(f"{place}: {error}") from error


def impersonation(user: User) -> list[tuple[str, str]]:
    """The headers that make a request count as someone else's."""
    others = [("Impersonate-Uid", user.as_uid)] if user.as_uid else []
    others += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        others += [(f"Impersonate-Extra-{quote(key, safe=_IN_HEADER_NAMES)}", value) for value in values]
    if not user.as_user:
        if others:
            raise BackstopError("as-uid, as-groups and as-user-extra need a user to impersonate, under as")
        return []
    headers = [("Impersonate-User", user.as_user), *others]
    for _, value in headers:
        if not value.isprintable():
            raise BackstopError(f"cannot impersonate {value!r}, which has a control character")
    return headers


def check_proxy(cluster: Cluster) -> None:
    """The transport would speak HTTP to any kind of proxy. A proxy's URL may hold a password, so it is not shown."""
    server = urlsplit(cluster.server)
    place, proxy = "proxy-url", cluster.proxy_url
    if not proxy and not proxy_bypass(server.hostname or ""):
        place, proxy = f"{server.scheme.upper()}_PROXY", getproxies().get(server.scheme, "")
    scheme, has_scheme, _ = proxy.partition("://")
    if has_scheme and scheme.lower() not in ("http", "https"):
        raise BackstopError(f"{place}: a {scheme} proxy is not supported. Use an HTTP proxy, or `kubectl proxy`")
