"""The site file's `node` section: where the node listens, who may call it, and where its results go."""

import ipaddress
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cbct2ct.errors import InputError
from cbct2ct.io.site import number_of, place_of, settings_of, site_document, yes_or_no

RESULT_KINDS = ("structure set", "reg", "dose")  # What goes with a synthetic CT.
# Each one's unit, least and most. A weekend must not cost a course its planning data.
_NUMBERS = {
    "quiet_seconds": ("s|seconds?", 1, 3600),
    "wait_minutes": ("min|minutes?", 0, 10_080),
    "keep_days": ("d|days?", 7, 36_500),
}
_NESTED = ("callers", "destinations", "tls")
_KEYS = ("ae_title", "address", "port", "watch", *_NUMBERS, *_NESTED)
_ALIASES = dict.fromkeys(("aet", "ae", "title"), "ae_title") | dict.fromkeys(("host", "ip", "hostname"), "address")
_ALIASES |= {"destination": "destinations", "caller": "callers", "allowedcallers": "callers", "cert": "certificate"}
_KIND_ALIASES = {"structures": "structure set", "rtstruct": "structure set", "registration": "reg", "rtdose": "dose"}

type Network = ipaddress.IPv4Network | ipaddress.IPv6Network


@dataclass(frozen=True)
class Caller:
    """Who may send: an AE title, an address or network, or both. Scans of unclear kind from a `linac` are CBCTs."""

    ae_title: str = ""
    network: Network | None = None
    linac: bool = False

    def is_(self, ae_title: str, address: str) -> bool:
        """Whether an association with this title, from this address, is this caller's."""
        return self.ae_title in ("", ae_title) and (not self.network or ipaddress.ip_address(address) in self.network)


@dataclass(frozen=True)
class Destination:
    """Where results go. Its queue goes by its `name`."""

    name: str
    ae_title: str
    address: str
    port: int
    tls: bool = False
    leave_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class TLS:
    """The node's certificate and key, and the certificates that it trusts, as PEM files."""

    certificate: Path
    key: Path | None = None
    trusted: Path | None = None

    def context(self, *, listens: bool) -> ssl.SSLContext:
        """A destination must always prove who it is; a caller, if there are `trusted` certificates."""
        purpose = ssl.Purpose.CLIENT_AUTH if listens else ssl.Purpose.SERVER_AUTH
        try:
            context = ssl.create_default_context(purpose, cafile=self.trusted)
            context.load_cert_chain(self.certificate, self.key, password="")  # Or it would ask at the terminal.
        except OSError as error:
            raise InputError(
                f"The node's TLS files cannot be used ({error.strerror}). Check that {self.certificate}, its key and "
                "the trusted certificates are PEM files that can be read, and that the key has no password."
            ) from error
        if self.trusted:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """By default only this machine can call, nothing is sent, and nothing is deleted."""

    ae_title: str = "CBCT2CT"
    address: str = "127.0.0.1"
    port: int = 11112
    callers: tuple[Caller, ...] = ()
    destinations: tuple[Destination, ...] = ()
    tls: TLS | None = None
    watch: Path | None = None
    quiet_seconds: float = 30  # Of silence, before a case starts whose objects cannot show that it is complete.
    wait_minutes: float = 5  # Likewise, for one that is known to lack something.
    keep_days: float | None = None

    @property
    def wait_s(self) -> float:
        """How long to wait for what is known to be missing."""
        return max(60 * self.wait_minutes, self.quiet_seconds)

    def __post_init__(self) -> None:
        if not (self.callers or ipaddress.ip_address(self.address).is_loopback):
            raise InputError(
                f"To listen on {self.address}, the site file must list the node's callers. See docs/node.md."
            )
        if not 0 <= self.port <= 65_535:
            raise InputError(f"There is no port {self.port}. Give one up to 65535.")
        if len({one.name.casefold() for one in self.destinations}) < len(self.destinations):
            raise InputError("Two destinations have one AE title or name. Give each a name of its own.")
        if not self.tls and any(one.tls for one in self.destinations):
            raise InputError("A destination has tls: yes, so the node needs a tls section with its certificate.")


def read_node_settings(path: Path | None) -> NodeSettings:
    """Read the node's section of a site file; with none, give the defaults."""
    if path is None or not (node := site_document(path).get("node")):
        return NodeSettings()
    found, where = _section(node, path, _KEYS, nested=_NESTED), place_of(node, path)
    for key in _NUMBERS.keys() & found.keys():
        unit, least, most = _NUMBERS[key]
        found[key] = number_of(key, found[key], unit, wanted := f"a number from {least} to {most}", where=path)
        if not least <= found[key] <= most:
            raise InputError(f"{path} has the {key} {found[key]:g}. Give {wanted}.")
    if "address" in found:
        try:
            found["address"] = str(ipaddress.ip_address(re.sub("(?i)^localhost$", "127.0.0.1", found["address"])))
        except ValueError:
            raise InputError(f"{where}: give the node's address as numbers, such as 10.0.4.7 or 0.0.0.0.") from None
    if "watch" in found:
        found["watch"] = path.parent.absolute() / found["watch"]
    if "tls" in found:
        files = _section(found["tls"], path, ("certificate", "key", "trusted"), needs=("certificate",))
        found["tls"] = TLS(**{key: path.parent / name for key, name in files.items()})
    found["callers"] = tuple(_caller(one, path) for one in _entries(found.get("callers")))
    destinations = _entries(found.get("destinations"))
    found["destinations"] = tuple(_destination(one, path, tls="tls" in found) for one in destinations)
    return NodeSettings(**found)


def _section(
    node: yaml.Node, path: Path, keys: Sequence[str], *, nested: Sequence[str] = (), needs: Sequence[str] = ()
) -> dict[str, Any]:
    where = place_of(node, path)
    if not (isinstance(node, yaml.MappingNode) and node.value):
        raise InputError(f"{where}: settings are expected here, as `name: value`. They are {', '.join(keys)}.")
    found = settings_of(node, path, keys, nested=nested, aliases=_ALIASES)
    if absent := [key for key in needs if not found.get(key)] or [key for key in found if not found[key]]:
        raise InputError(f"{where}: give the {' and the '.join(absent)}.")
    if "ae_title" in found:
        _require_title(found["ae_title"], where)
    if "port" in found:
        if not (re.fullmatch("[0-9]{1,5}", found["port"]) and 0 < int(found["port"]) <= 65_535):
            raise InputError(f"{where}: the port {found['port']!r} is not a number from 1 to 65535.")
        found["port"] = int(found["port"])
    return found


def _require_title(title: str, where: str) -> None:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title):
        raise InputError(f"{where}: {title!r} is no AE title. Use 1 to 16 plain ASCII characters, without a backslash.")


def _entries(node: yaml.Node | None) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node] if node else []


def _caller(node: yaml.Node, path: Path) -> Caller:
    """Settings, or one word that is an address or else an AE title."""
    where = place_of(node, path)
    if isinstance(node, yaml.ScalarNode) and not re.search(r"[,@:/]|\d\.\d", word := node.value.strip()):
        _require_title(word, where)
        return Caller(word)
    if isinstance(node, yaml.ScalarNode):
        return Caller(network=_network(node.value.strip(), where))
    found = _section(node, path, ("ae_title", "address", "linac"))
    if not found.keys() - {"linac"}:
        raise InputError(f"{where}: give the caller's ae_title, its address, or both.")
    network = _network(found["address"], where) if "address" in found else None
    return Caller(found.get("ae_title", ""), network, yes_or_no("linac", found.get("linac", "no"), where=where))


def _network(text: str, where: str) -> Network:
    with suppress(ValueError):
        return ipaddress.ip_network(text, strict=False)
    raise InputError(
        f"{where}: {text!r} is no address, such as 10.0.4.21 or 10.0.4.0/24. "
        "Write each caller on a line of its own, as `- {ae_title: LINAC1, address: 10.0.4.21}`."
    )


def _destination(node: yaml.Node, path: Path, *, tls: bool) -> Destination:
    needs, where = ("ae_title", "address", "port"), place_of(node, path)
    found = _section(node, path, (*needs, "name", "tls", "leave_out"), nested=("leave_out",), needs=needs)
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?|[0-9a-fA-F]*(:[0-9a-fA-F]*){2,7}", found["address"], re.ASCII):
        raise InputError(f"{where}: {found['address']!r} is no host name or address. Give the port by itself.")
    words = [word for one in _entries(found.get("leave_out")) for word in re.split("[,;]", str(one.value))]
    kinds = [_KIND_ALIASES.get(kind := word.strip().lower().replace("_", " "), kind) for word in words]
    if not {*kinds} <= {*RESULT_KINDS}:
        raise InputError(f"{where}: leave_out takes any of {', '.join(RESULT_KINDS)}.")
    found |= {"tls": yes_or_no("tls", found["tls"], where=where) if "tls" in found else tls, "leave_out": tuple(kinds)}
    return Destination(**{"name": found["ae_title"]} | found)
