"""The site file's section for the node."""

import ipaddress

import pytest

from cbct2ct.errors import InputError
from cbct2ct.io.node_settings import TLS, Caller, Destination, NodeSettings, read_node_settings
from cbct2ct.io.site import Site, read_site

CLEAN = """
node:
  ae_title: SCT
  address: 0.0.0.0
  port: 104
  quiet_seconds: 12.5
  callers:
    - {ae_title: LINAC1, address: 10.0.4.21, linac: yes}
  destinations:
    - {ae_title: ARIA, address: aria.example, port: 105, leave_out: [dose, REG]}
"""
AS_TYPED = """\ufeff# Our node\r
Node:\r
\tAE Title: "SCT "\r
\tIP: 0.0.0.0\r
\r
\tPort: '104'\r
\tquiet-seconds: 12,5 s\r
\tAllowed callers: {AET: LINAC1, Host: 10.0.4.21, Linac: True}\r
\tDestination:\r
\t\tAE: ARIA\r
\t\tHost: aria.example\r
\t\tPort: 105\r
\t\tLeave out: RTDOSE; registration\r
"""


def read(tmp_path, text):
    (tmp_path / "site.yaml").write_text(text, "utf-8", newline="")
    return read_node_settings(tmp_path / "site.yaml")


def test_by_default_it_hears_only_this_machine_sends_nowhere_and_deletes_nothing(tmp_path):
    for found in (read_node_settings(None), read(tmp_path, "station: CT1")):
        assert (found.address, found.ae_title, found.destinations, found.keep_days) == (
            "127.0.0.1",
            "CBCT2CT",
            (),
            None,
        )


@pytest.mark.parametrize("text", [CLEAN, AS_TYPED])
def test_a_file_as_typed_is_the_clean_one_and_changes_no_result(tmp_path, text):
    assert read(tmp_path, text) == NodeSettings(
        ae_title="SCT",
        address="0.0.0.0",
        port=104,
        quiet_seconds=12.5,
        callers=(Caller("LINAC1", ipaddress.ip_network("10.0.4.21"), linac=True),),
        destinations=(Destination("ARIA", "ARIA", "aria.example", 105, leave_out=("dose", "reg")),),
    )
    assert read_site(tmp_path / "site.yaml") == Site()


def test_a_caller_is_a_title_an_address_or_a_network(tmp_path):
    callers = read(tmp_path, "node: {callers: [0123, 10.0.4.21, 10.1.0.0/16, '::1']}").callers
    tried = ("0123", "10.9.9.9"), ("X", "10.0.4.21"), ("X", "10.1.7.7"), ("X", "::1"), ("123", "10.0.4.22")
    assert [[one.is_(*who) for one in callers].count(True) for who in tried] == [1, 1, 1, 1, 0]


def test_files_lie_beside_the_site_file_and_destinations_follow_its_tls(tmp_path):
    to = "[{ae_title: A, address: a, port: 1}, {ae_title: A, name: B, address: b, port: 1, tls: no}]"
    found = read(tmp_path, f"node: {{watch: in, tls: {{certificate: node.pem}}, destinations: {to}}}")
    assert (found.watch, found.tls) == (tmp_path / "in", TLS(tmp_path / "node.pem"))
    assert [one.tls for one in found.destinations] == [True, False]
    with pytest.raises(InputError, match="TLS files cannot be used"):
        found.tls.context(listens=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{address: 0.0.0.0}", "must list the node's callers"),
        ("{address: '::', callers: []}", "must list the node's callers"),
        ("{address: linac-pc}", "address as numbers"),
        ("yes", "settings are expected here"),
        ("{prot: 104}", "'prot' is not a setting"),
        ("{port: 1, Port: 2}", "set twice"),
        ("{port: 70000}", "from 1 to 65535"),
        ("{ae_title: SEVENTEEN_LETTERS}", "no AE title"),
        ("{ae_title: ''}", "give the ae_title"),
        ("{keep_days: 1}", "from 7 to"),
        ("{quiet_seconds: soon}", "Give a number"),
        ("{callers: 'A, B'}", "each caller on a line"),
        ("{callers: [10.0.4.256]}", "is no address"),
        ("{callers: [{linac: yes}]}", "give the caller's ae_title"),
        ("{callers: [{ae_title: A, linac: perhaps}]}", "yes or no"),
        ("{destinations: [ARIA]}", "settings are expected here"),
        ("{destinations: [{ae_title: A}]}", "give the address and the port"),
        ("{destinations: [{ae_title: A, address: 'a:104', port: 104}]}", "port by itself"),
        ("{destinations: [{ae_title: A, address: a, port: 1, leave_out: series}]}", "leave_out takes"),
        ("{destinations: [{ae_title: A, address: a, port: 1, tls: yes}]}", "needs a tls section"),
        ("{destinations: [{ae: A, host: a, port: 1}, {ae: a, host: b, port: 1}]}", "name of its own"),
        ("{tls: {key: a.key}}", "give the certificate"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"node: {text}")
