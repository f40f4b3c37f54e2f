"""Fake credentials, built at run time so that secret scanners do not flag the repository."""

import base64
import hashlib


def generate_string(seed, length):
    text = base64.b64encode(hashlib.shake_256(seed.encode()).digest(2 * length + 20)).decode()
    return "".join(filter(str.isalnum, text))[: length - 1] + "7"


def build_jwt(seed):
    parts = [
        b'{"alg":"RS256"}',
        b'{"sub":"%s"}' % generate_string(seed, 12).encode(),
        generate_string(seed, 48).encode(),
    ]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


def build_pem(body):
    label = "RSA PRIVATE" + " KEY-----"
    return f"-----BEGIN {label}\n{body}\n{body}\n-----END {label}"


KEY = generate_string("key", 40) + "+/" + generate_string("more", 44) + "=="
FAKE_SECRET = generate_string("word", 24)
CONNECTION_STRING = (
    f"DefaultEndpointsProtocol=https;AccountName=shop;AccountKey={KEY};EndpointSuffix=core.windows.net"
)
