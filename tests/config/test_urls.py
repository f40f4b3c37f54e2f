import pytest

from toolcrib.config.urls import is_loopback, is_loopback_http_url


@pytest.mark.parametrize("host", ["localhost", "LocalHost", "127.0.0.1", "127.0.0.2", "::1"])
def test_loopback_hosts(host):
    assert is_loopback(host)


@pytest.mark.parametrize("host", [None, "", "0.0.0.0", "::", "localhost.example", "127.0.0.1.example"])
def test_other_hosts(host):
    assert not is_loopback(host)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://localhost", True),
        ("http://[::1]:8080/path", True),
        ("http://localhost@host.example/", False),
        ("http://localhost:80@host.example/", False),
        ("http://host.example/localhost", False),
        ("ftp://localhost/", False),
    ],
)
def test_loopback_http_urls(url, expected):
    assert is_loopback_http_url(url) is expected
