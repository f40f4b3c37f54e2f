import pytest

from toolcrib.screening.known_secrets import KNOWN_SECRETS, KnownSecrets


@pytest.fixture(autouse=True)
def isolate_known_secrets(monkeypatch):
    for name, value in vars(KnownSecrets()).items():
        monkeypatch.setattr(KNOWN_SECRETS, name, value)
