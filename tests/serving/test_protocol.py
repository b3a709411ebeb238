"""HTTP on a bare socket: an answer's head is held back for its body, and must never be left behind."""

import socket

import pytest

BODY = b'{"experiment": "protocol", "arms": ["a"]}'
SELECT = b"POST /v1/select HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n" % len(BODY)


@pytest.fixture
def connection(shared):
    with socket.create_connection((shared.http.base_url.host, shared.http.base_url.port), 20) as connection:
        yield connection


def test_an_answer_comes_in_one_piece(connection):
    for _ in range(50):
        connection.sendall(SELECT + b"\r\n" + BODY)
        assert connection.recv(4096).endswith(b'"arm":"a"}')


@pytest.mark.parametrize("header", [b"", b"Connection: close\r\n"])
def test_a_head_without_a_body_is_sent(connection, header):
    connection.sendall(b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n" + header + b"\r\n")
    answer = connection.recv(4096)
    assert (answer[:12], answer[-4:]) == (b"HTTP/1.1 200", b"\r\n\r\n")


def test_a_client_may_wait_for_leave_to_send_its_body(connection):
    connection.sendall(SELECT + b"Expect: 100-continue\r\n\r\n")
    assert connection.recv(4096).startswith(b"HTTP/1.1 100")
    connection.sendall(BODY)
    assert connection.recv(4096).endswith(b'"arm":"a"}')


def test_pipelined_requests_are_answered_in_order(connection):
    missing = b"GET /nowhere HTTP/1.1\r\nHost: localhost\r\n\r\n"
    connection.sendall(SELECT + b"\r\n" + BODY + missing + SELECT + b"Connection: close\r\n\r\n" + BODY)
    answers = b"".join(iter(lambda: connection.recv(4096), b"")).split(b"HTTP/1.1 ")[1:]
    assert [(answer[:3], answer[-1:]) for answer in answers] == [
        (b"200", b"}"),
        (b"404", b"}"),
        (b"200", b"}"),
    ]


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.mark.parametrize("offer", [b"h2c", b"websocket"])
@pytest.mark.parametrize("cut", [0, 30, len(SELECT) + 20, len(SELECT) + 60])
def test_an_offer_to_upgrade_is_ignored(connection, offer, cut):
    upgrade = b"Upgrade: %s\r\nConnection: Upgrade" % offer
    both = SELECT + upgrade + b"\r\n\r\n" + BODY + SELECT + upgrade + b", close\r\n\r\n" + BODY
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(both[:cut])
    connection.sendall(both[cut:])
    assert read_to_end(connection).count(b'"arm":"a"}') == 2


@pytest.mark.parametrize(("size", "status"), [(65_536, b"200"), (65_537, b"431")])
def test_a_head_may_have_64_kib(connection, size, status):
    start = SELECT + b"Connection: close\r\nCookie: "
    connection.sendall(start.ljust(size - 4, b"x") + b"\r\n\r\n" + BODY)
    assert read_to_end(connection)[9:12] == status


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (SELECT + b"A: b\r\n" * 99 + b"\r\n" + BODY, b"headers_too_large"),
        (b"GET /" + b"x" * 100_000, b"headers_too_large"),
        (
            b"POST /v1/select HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"b" * 100_000,
            b"headers_too_large",
        ),
        (b"CONNECT /v1/select HTTP/1.1\r\n\r\n", b"bad_request"),
        (b"\x16\x03\x01 not HTTP", b"bad_request"),
    ],
    ids=["many headers", "long path", "long trailer", "connect", "not HTTP"],
)
def test_a_request_that_cannot_be_read_gets_an_error_object(connection, sent, code):
    connection.sendall(sent)
    assert b'{"error":{"code":"%s"' % code in read_to_end(connection)


def test_a_deep_pipeline_is_answered_up_to_a_limit_and_then_closed(connection):
    connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n" * 1000)
    answers = read_to_end(connection).split(b"HTTP/1.1 200")[1:]
    assert 128 <= len(answers) < 1000
    assert b"connection: close" in answers[-1]


def test_a_change_whose_body_never_ends_is_not_made(shared, connection, name):
    body = b'{"arms": ["a"]}'
    connection.sendall(b"PUT /v1/experiments/%s HTTP/1.1\r\n" % name.encode())
    connection.sendall(b"Content-Length: 100\r\nExpect: 100-continue\r\n\r\n")
    assert connection.recv(4096).startswith(b"HTTP/1.1 100")
    connection.sendall(body)
    shared.call("GET", "/healthz")  # by its answer, the worker has read what was sent before it
    connection.shutdown(socket.SHUT_WR)
    assert read_to_end(connection) == b""
    shared.declare(f"{name}-later", "a")
    assert shared.http.get(f"/v1/experiments/{name}").status_code == 404
