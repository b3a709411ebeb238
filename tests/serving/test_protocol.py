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
