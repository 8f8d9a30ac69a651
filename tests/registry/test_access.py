"""Logins, tokens, redirects, proxies and plain HTTP."""

import base64
import json
import os
import shutil
import ssl
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adamk.artifact.encoding import digest_of
from adamk.errors import InputError
from adamk.registry import access, session
from adamk.registry.credentials import find_credentials
from adamk.registry.session import parse_challenges
from tests.artifact.samples import read_tree
from tests.registry.mock import Reply, complaint, serving
from tests.registry.samples import BASIC, PASSWORD, USER, WEIGHTS, WEIGHTS_DIGEST, holds_exactly, log_in


@pytest.fixture
def other():
    """A second server: blob storage, a token service or a proxy."""
    with serving() as server:
        yield server


def want_password(registry):
    challenge = Reply(401, complaint("who are you"), {"WWW-Authenticate": 'Basic realm="tests"'})
    registry.hooks.insert(0, lambda request: request.headers["Authorization"] != f"Basic {BASIC}" and challenge)


def want_tokens(registry, service, field="token"):
    """Gives the tokens that are valid, so that a test can expire them."""
    valid = set()
    challenge = Reply(401, headers={"WWW-Authenticate": f'Bearer realm="{service.url}/token",service="a, b"'})

    def issue(_):
        valid.add(f"Bearer {(token := os.urandom(8).hex())}")
        return Reply(200, json.dumps({field: token}).encode())

    service.hooks.append(issue)
    registry.hooks.append(lambda request: request.headers["Authorization"] not in valid and challenge)
    return valid


def redirect_blobs(registry, storage):
    storage.blobs = registry.blobs
    registry.hooks.append(
        lambda request: (
            "/blobs/sha256" in request.path and Reply(307, headers={"Location": f"{storage.url}{request.path}?grant=x"})
        )
    )


def install_helper(monkeypatch, script):
    Path("docker-credential-vault").write_text(f"#!/bin/sh\n{script}\n")
    Path("docker-credential-vault").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("field", ["token", "access_token"])
def test_a_password_buys_one_token_with_no_more_rights_than_needed(adamk, mock, other, folder, field):
    want_tokens(mock, other, field)
    log_in({"auths": {mock.host: {"auth": BASIC}}})
    adamk("push", folder, mock.reference())
    adamk("pull", mock.reference())
    assert [(request.headers["Authorization"], request.query) for request in other.requests] == [
        (f"Basic {BASIC}", {"service": ["a, b"], "scope": [f"repository:models/tiny:{actions}"]})
        for actions in ("pull,push", "pull")
    ]


def test_a_public_repository_needs_no_login(adamk, mock, other, bundle):
    want_tokens(mock, other)
    assert adamk("pull", mock.hold(bundle))["digest"] == bundle.digest
    assert [request.headers["Authorization"] for request in other.requests] == [None]


def test_a_token_that_expires_during_an_upload_is_renewed(adamk, mock, other, folder):
    valid = want_tokens(mock, other)
    mock.hooks.insert(0, lambda request: valid.clear() if request.body == WEIGHTS and not other.requests[1:] else None)
    adamk("push", folder, mock.reference())
    assert len(other.requests) == 2 and mock.blobs[WEIGHTS_DIGEST] == WEIGHTS


def test_an_identity_token_is_exchanged(adamk, mock, other, bundle):
    want_tokens(mock, other, "access_token")
    log_in({"auths": {mock.host: {"identitytoken": "long-lived"}}})
    adamk("pull", mock.hold(bundle))
    form = parse_qs(other.requests[0].body.decode())
    assert (form["grant_type"], form["refresh_token"]) == (["refresh_token"], ["long-lived"])


@pytest.mark.parametrize("reply", [Reply(401), Reply(200, b"<html>"), Reply(200, b'{"token": "a\\r\\nb"}')])
def test_a_token_service_that_gives_no_token(adamk, mock, other, reply):
    other.hooks.append(lambda _: reply)
    want_tokens(mock, other)
    assert mock.host in adamk("pull", mock.reference(), exits=5)


def test_blob_storage_sees_no_credentials_and_its_grant_is_not_shown(adamk, mock, other, bundle, new_host):
    redirect_blobs(mock, other)
    want_password(mock)
    log_in({"auths": {mock.host: {"auth": BASIC}}})
    assert holds_exactly(adamk("pull", mock.hold(bundle))["path"], bundle)
    assert other.downloads(WEIGHTS_DIGEST) == [None]

    new_host()
    want_password(other)
    message = adamk("pull", mock.reference(), exits=5)
    assert other.host in message and "grant" not in message
    assert {request.headers["Authorization"] for request in other.requests} == {None}


def test_an_upload_that_is_sent_elsewhere_takes_no_credentials_along(adamk, mock, other, folder):
    def hand_over(request):
        if request.method == "POST":
            return Reply(
                202, headers={"Location": other.url + request.path + other.answer(request).headers["Location"]}
            )

    mock.hooks.append(hand_over)
    want_password(mock)
    log_in({"auths": {mock.host: {"auth": BASIC}}})
    adamk("push", folder, mock.reference())
    assert other.blobs[WEIGHTS_DIGEST] == WEIGHTS
    assert {request.headers["Authorization"] for request in other.requests} == {None}


@pytest.mark.parametrize(
    ("location", "fault"), [("again", "without end"), ("file:///blob", "not HTTP"), ("http://[", "not valid")]
)
def test_a_redirect_that_leads_nowhere(adamk, mock, location, fault):
    mock.hooks.append(lambda _: Reply(302, headers={"Location": location}))
    assert fault in adamk("pull", mock.reference(), exits=5)


def test_beyond_loopback_plain_http_must_be_asked_for(adamk, mock, bundle, monkeypatch):
    monkeypatch.setattr(session, "is_loopback", lambda _: False)
    assert "--plain-http" in adamk("pull", mock.hold(bundle), exits=5)
    assert not mock.requests
    assert adamk("pull", mock.reference(), "--plain-http")["digest"] == bundle.digest
    assert adamk("pull", f"http://{mock.reference()}")["digest"] == bundle.digest


@pytest.mark.parametrize("lead_away", [want_tokens, redirect_blobs])
def test_tls_is_not_left_for_plain_http(adamk, other, certificate, bundle, monkeypatch, lead_away):
    monkeypatch.setattr(session, "is_loopback", lambda _: False)
    with serving(certificate) as secure:
        lead_away(secure, other)
        assert "over plain HTTP" in adamk("pull", secure.hold(bundle), "--ca-file", certificate.file, exits=5)
    assert not other.requests


def test_a_proxy_is_used_unless_no_proxy_names_the_host(adamk, mock, other, bundle, monkeypatch):
    monkeypatch.setattr(access, "is_loopback", lambda _: False)
    monkeypatch.setenv("HTTP_PROXY", f"http://{USER}:open%3Asesame@{other.host}")
    other.hooks.append(mock.answer)
    adamk("pull", mock.hold(bundle), "--plain-http")
    assert mock.requests and not other.requests
    monkeypatch.delenv("NO_PROXY")
    adamk("pull", mock.reference(), "--plain-http")
    assert {request.headers["Proxy-Authorization"] for request in other.requests} == {f"Basic {BASIC}"}


def test_a_client_certificate_from_dockers_folder(adamk, certificate, bundle):
    with serving(certificate) as secure:
        secure.socket.context.verify_mode = ssl.CERT_REQUIRED
        secure.socket.context.load_verify_locations(certificate.file)
        (folder := Path("docker/certs.d", secure.host)).mkdir(parents=True)
        shutil.copy(certificate.file, folder / "ca.crt")
        adamk("pull", secure.hold(bundle), exits=5)
        shutil.copy(certificate.file, folder / "client.cert")
        shutil.copy(certificate.key, folder / "client.key")
        assert adamk("pull", secure.reference())["digest"] == bundle.digest


@pytest.mark.parametrize(
    ("entries", "exempt", "proxied"),
    [
        ("a.example", ["a.example", "b.a.example:5000", "A.example."], ["ba.example", "a.example.org"]),
        (".A.example.", ["a.example", "b.a.example"], ["ba.example"]),
        ("*.a.example", ["b.a.example", "c.b.a.example"], ["a.example", "ba.example"]),
        ("a.example:443,b.example:5000", ["a.example", "b.example:5000"], ["a.example:5000", "b.example"]),
        (" a.example ,, b.example c.example", ["a.example", "b.example", "c.example"], ["d.example"]),
        ("bücher.example", ["xn--bcher-kva.example"], ["bucher.example"]),
        ("10.1.2.3", ["10.1.2.3:5000", "[::ffff:10.1.2.3]"], ["10.1.2.30", "110.1.2.3"]),
        ("10.1.2.3:5000", ["10.1.2.3:5000"], ["10.1.2.3"]),
        ("10.1.2.3/9", ["10.0.0.0", "10.127.255.255:5000"], ["10.128.0.0", "a.example", "[fd00::1]"]),
        ("fd00::1,[fd00::2],[fd00::3]:5000", ["[fd00:0::1]", "[fd00::2]:1", "[fd00::3]:5000"], ["[fd00::3]"]),
        ("FD00::/8", ["[fdff::1]:5000"], ["[fe00::1]", "10.1.2.3"]),
        ("a.example,*", ["b.example", "10.1.2.3"], []),
        (".,:443,10.0.0.0/33,a..b,[,2.3,*a.example", ["localhost", "[::1]"], ["a.example", "10.1.2.3"]),
    ],
)
def test_the_forms_of_no_proxy(monkeypatch, entries, exempt, proxied):
    """Nothing is connected to."""
    monkeypatch.setenv("NO_PROXY", entries)
    assert [host for host in (*exempt, *proxied) if access.proxy_for(f"https://{host}/v2/")] == proxied


def test_a_ca_file_has_one_encoding(adamk, certificate, bundle):
    text = f"# Zürich\n{certificate.file.read_text()}"
    with serving(certificate) as secure:
        for saved in (text, certificate.file.read_text()):
            Path("ca.pem").write_text(saved, "utf-8-sig", newline="\r\n")
            assert adamk("pull", secure.hold(bundle), "--ca-file", "ca.pem")["digest"] == bundle.digest
        Path("ca.pem").write_text(text, "utf-16")
        assert "saved as UTF-8" in adamk("pull", secure.reference(), "--ca-file", "ca.pem", exits=2)


@pytest.mark.parametrize(("content", "fault"), [(None, "No such file"), ("text", "not in PEM"), ("", "not in PEM")])
def test_a_ca_file_that_is_none(adamk, mock, content, fault):
    if content is not None:
        Path("ca.pem").write_text(content)
    assert fault in adamk("pull", mock.reference(), "--ca-file", "ca.pem", exits=2)


@pytest.mark.parametrize("key", ["credsStore", "credHelpers"])
def test_a_helper_program_gives_the_password(adamk, mock, bundle, monkeypatch, key):
    answer = json.dumps({"Username": USER, "Secret": PASSWORD})
    install_helper(monkeypatch, f"""[ "$1 $(cat)" = "get {mock.host}" ] && echo '{answer}'""")
    log_in({key: "vault" if key == "credsStore" else {mock.host: "vault"}})
    want_password(mock)
    assert adamk("pull", mock.hold(bundle))["digest"] == bundle.digest


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (None, "Cannot run docker-credential-vault"),
        ("echo sealed; exit 1", "sealed"),
        ("echo hello", "did not answer with a Username"),
        ("echo credentials not found in native keychain; exit 1", "There are no credentials"),
    ],
)
def test_a_helper_program_that_fails(adamk, mock, monkeypatch, script, fault):
    if script:
        install_helper(monkeypatch, script)
    log_in({"credsStore": "vault"})
    want_password(mock)
    assert fault in adamk("pull", mock.reference(), exits=5)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("scheme", ["Basic", "Bearer"])
def test_a_helper_is_asked_again_when_its_password_runs_out(adamk, mock, other, folder, monkeypatch, scheme, status):
    def accepted():
        return f"{scheme} " + base64.b64encode(f"{USER}:{Path('secret').read_text()}".encode()).decode()

    def guard(request):
        if request.body == WEIGHTS and Path("secret").read_text() == "first":
            Path("next").write_text("second")
            Path("next").replace("secret")
        if not request.headers["Authorization"]:
            return challenge
        return request.headers["Authorization"] != accepted() and (challenge if status == 401 else Reply(403))

    challenge = Reply(401, headers={"WWW-Authenticate": f'{scheme} realm="{other.url}/token"'})
    Path("secret").write_text("first")
    install_helper(monkeypatch, f"""printf '{{"Username": "{USER}", "Secret": "%s"}}' "$(cat secret)" """)
    log_in({"credsStore": "vault"})
    other.hooks.append(lambda request: Reply(200, json.dumps({"token": request.headers["Authorization"][6:]}).encode()))
    mock.hooks.append(guard)
    adamk("push", folder, mock.reference())
    assert Path("secret").read_text() == "second" and mock.blobs[WEIGHTS_DIGEST] == WEIGHTS


def test_a_put_that_outlasts_every_token_is_not_blamed_on_the_login(adamk, mock, other, folder, monkeypatch):
    monkeypatch.setattr("adamk.registry.transfers.WORKERS", 1)  # The mock would revoke other blobs' new tokens too.
    valid = want_tokens(mock, other)
    mock.hooks.insert(0, lambda request: valid.clear() if request.body == WEIGHTS else None)
    mock.blobs |= {digest_of(data): data for data in read_tree(folder).values() if data != WEIGHTS}
    log_in({"auths": {mock.host: {"auth": BASIC}}})
    message = adamk("push", folder, mock.reference(), exits=5)
    assert "--chunk-size" in message and "credentials" not in message
    adamk("push", folder, mock.reference(), "--chunk-size", "1MiB")


def test_a_login_that_is_revoked_during_an_upload_is_blamed(adamk, mock, other, folder):
    def revoke(request):
        if request.body == WEIGHTS:
            other.hooks[:] = [lambda _: Reply(401)]
            valid.clear()

    valid = want_tokens(mock, other)
    mock.hooks.insert(0, revoke)
    log_in({"auths": {mock.host: {"auth": BASIC}}})
    message = adamk("push", folder, mock.reference(), exits=5)
    assert f"credentials of {USER}" in message and "--chunk-size" not in message


def logins(*keys):
    """Each is named as its key."""
    return {key: {"username": key.rpartition("/")[2], "password": key} for key in keys}


def users_by_team(requests):
    seen = {}
    for request in requests:
        if login := request.headers["Authorization"]:
            team = request.query["scope"][0].split(":")[1] if "scope" in request.query else request.path[4:]
            seen.setdefault(team.split("/")[0], set()).add(base64.b64decode(login[6:]).decode().partition(":")[0])
    return seen


def test_a_copy_between_teams_uses_the_login_of_each(adamk, mock, other, bundle):
    want_tokens(mock, other)
    mock.hold(bundle)
    log_in({"auths": logins(mock.host, f"{mock.host}/a", f"{mock.host}/b")})
    adamk("push", f"{mock.host}/a/tiny:1", f"{mock.host}/b/tiny:2")
    assert users_by_team(other.requests) == {"a": {"a"}, "b": {"b"}}


@pytest.mark.parametrize("teams", ["a", "ab"])
def test_a_redirect_to_another_repository_takes_no_login_along(adamk, mock, bundle, teams):
    challenge = Reply(401, headers={"WWW-Authenticate": 'Basic realm="tests"'})
    mock.hooks += [
        lambda request: not request.headers["Authorization"] and challenge,
        lambda request: (
            request.path.startswith("/v2/a/tiny/blobs/")
            and Reply(307, headers={"Location": request.path.replace("/a/", "/b/")})
        ),
    ]
    mock.hold(bundle)
    log_in({"auths": logins(*(f"{mock.host}/{team}" for team in teams))})
    adamk("pull", f"{mock.host}/a/tiny:1", exits=0 if "b" in teams else 5)
    assert users_by_team(mock.requests) == {team: {team} for team in teams}


def test_a_token_service_that_redirects_passes_no_password_on(adamk, mock, other, bundle):
    with serving() as third:
        third.hooks.append(lambda _: Reply(401))
        other.hooks.append(lambda _: Reply(307, headers={"Location": f"{third.url}/token"}))
        want_tokens(mock, other)
        log_in({"auths": {mock.host: {"auth": BASIC}}})
        adamk("pull", mock.hold(bundle), exits=5)
    assert [request.headers["Authorization"] for request in third.requests] == [None]


@pytest.mark.parametrize(
    ("key", "name", "found"),
    [
        ("https://Registry.example/v1/", "registry.example/a", True),
        ("https://registry.example/v2", "registry.example/a", True),
        ("registry.example/v2", "registry.example/a", False),
        ("registry.example", "registry.example:443/a", True),
        ("https://index.docker.io/v1/", "docker.io/library/a", True),
        ("docker.io/team", "index.docker.io/team/a", True),
        ("docker.io/team", "docker.io/library/a", False),
        ("registry.example", "registry.example:5000/a", False),
        ("registry.example.org", "registry.example/a", False),
        ("https://registry.example/v2/team/", "registry.example/team/a", True),
        ("https://registry.example/team", "registry.example/other/a", False),
        ("registry.example/team", "registry.example/team-b/a", False),
        ("registry.example/team/a", "registry.example/team", False),
        ("*.example", "registry.example/a", True),
        ("eu-*.*.example:5000/a", "eu-1.registry.example:5000/a", True),
        ("*.example", "eu.registry.example/a", False),
        ("*.registry.example", "registry.example/a", False),
        ("registry.*", "registry.example:5000/a", False),
        ("registry.example:*", "registry.example:5000/a", False),
        ("registry.example/*", "registry.example/a", False),
        ("[fd00::1]:5000", "[fd00::1]:5000/a", True),
        ("[fd00::1]:5000", "f:5000/a", False),
    ],
)
def test_a_login_is_for_its_own_host_and_path_alone(key, name, found):
    log_in({"auths": {key: {"auth": BASIC}}})
    credentials = find_credentials(*name.split("/", 1))
    assert (credentials and (credentials.user, credentials.password)) == ((USER, PASSWORD) if found else None)
    assert PASSWORD not in repr(credentials)


paths = st.lists(st.sampled_from(["/a", "/ab", "/a-b"]), max_size=3).map("".join)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from(["r.example", "*.example", "s.example"]), paths)), paths.filter(bool))
def test_the_longest_path_wins_in_any_order(keys, repository):
    log_in({"auths": logins(*map("".join, keys))})
    above = (str(path).rstrip("/") for path in (Path(repository), *Path(repository).parents))
    expected = (host + path for path in above for host in ("r.example", "*.example") if (host, path) in keys)
    found = find_credentials("r.example", repository[1:])
    assert (found and found.password) == next(expected, None)


@pytest.mark.parametrize(
    ("helpers", "repository", "password"),
    [
        ({"credHelpers": {"r.example": "vault"}}, "team/a", "helper of r.example"),
        ({"credHelpers": {"*.example": "vault"}}, "a", "helper of r.example"),
        ({"credHelpers": {"r.example/other": "vault"}}, "a", "r.example"),
        ({"credsStore": "vault"}, "team/a", "r.example/team"),
        ({"credsStore": "vault"}, "a", "helper of r.example"),
    ],
)
def test_helpers_beside_entries(monkeypatch, helpers, repository, password):
    install_helper(monkeypatch, """printf '{"Username": "u", "Secret": "helper of %s"}' "$(cat)" """)
    log_in({"auths": logins("r.example", "r.example/team"), **helpers})
    assert find_credentials("r.example", repository).password == password


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["config.json", ".dockerconfigjson"])
def test_logins_as_editors_and_kubernetes_save_them(name, encoding):
    Path("docker").mkdir()
    Path("docker", name).write_text(json.dumps({"auths": {"a.example": {"auth": BASIC}}}) + "\r\n", encoding)
    assert find_credentials("a.example", "a").password == PASSWORD


@pytest.mark.parametrize("config", [["secret"], {"auths": "secret"}, {"auths": {"a.example": {"auth": "secret"}}}])
def test_a_damaged_login_is_named_and_not_quoted(config):
    log_in(config)
    with pytest.raises(InputError, match=r"config\.json are not valid") as raised:
        find_credentials("a.example", "a")
    assert "secret" not in str(raised.value).rpartition("config.json")[2]


def test_challenges_of_several_schemes():
    header = r'Basic realm="a \"b\"", BEARER Realm="/token?x=1,2", service=plain,scope="repository:a:pull,push"'
    assert parse_challenges(header) == {
        "basic": {"realm": 'a "b"'},
        "bearer": {"realm": "/token?x=1,2", "service": "plain", "scope": "repository:a:pull,push"},
    }
