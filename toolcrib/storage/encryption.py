"""Encryption of JSON data that must be stored although it holds secrets."""

import hmac
import json
import os
import secrets
import tempfile
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolcrib.config.settings import AZURE_STATE, Settings

KEY_SETTING = "TOOLCRIB_ENCRYPTION_KEY"
MIN_KEY_LENGTH = 32

_SETTING_ADVICE = (
    f"Add the setting {KEY_SETTING}=<at least {MIN_KEY_LENGTH} random characters>, with the same value on "
    "every instance. `openssl rand -hex 32` prints one."
)
# Stored ciphertext depends on this value.
_DERIVATION_CONTEXT = b"toolcrib stored data 1"
_DIGEST_CONTEXT = b"toolcrib stored digest 1"


class EncryptionKeyError(Exception):
    """The key is missing, malformed or not the one that encrypted the data. The message holds no secret."""


class Cipher:
    """Authenticated encryption (Fernet). The first of `keys` encrypts, and each of them decrypts."""

    def __init__(self, keys: Sequence[str]) -> None:
        from cryptography.fernet import Fernet, MultiFernet

        self._keys = keys
        self._fernet = MultiFernet(
            [Fernet(urlsafe_b64encode(_derive_key(key, _DERIVATION_CONTEXT))) for key in keys]
        )

    def encrypt(self, data: Any) -> str:
        """Return ASCII text that is a third longer than the UTF-8 JSON of `data`, plus about 100 bytes."""
        text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
        return self._fernet.encrypt(text.encode(errors="surrogatepass")).decode()

    def decrypt(self, ciphertext: str) -> Any:
        """Return the data that `encrypt` was given. Raises EncryptionKeyError."""
        from cryptography.fernet import InvalidToken

        try:
            plaintext = self._fernet.decrypt(ciphertext.encode())
        except InvalidToken:
            raise EncryptionKeyError(
                "No configured key decrypts the stored data. Add the key that encrypted it to "
                f"{KEY_SETTING}, after a comma."
            ) from None
        return json.loads(plaintext.decode(errors="surrogatepass"))

    def sign_digest(self, digest: str) -> list[str]:
        """Return the HMAC of `digest` under each key."""
        return [
            hmac.new(_derive_key(key, _DIGEST_CONTEXT), digest.encode(), "sha256").hexdigest()
            for key in self._keys
        ]


def protect_digest(digest: str, settings: Settings) -> list[str]:
    """Return the form in which to store the digest of a secret, then the other forms that a row may have.

    A reader of the store could find a short secret by trying values against its plain digest.
    """
    try:
        return [*load_cipher(settings).sign_digest(digest), digest]
    except EncryptionKeyError:
        return [digest]


def load_cipher(settings: Settings) -> Cipher:
    """Build the app's cipher from TOOLCRIB_ENCRYPTION_KEY, or else from a file beside the SQLite state file.

    The file is created on first use. Raises EncryptionKeyError, with the setting to add.
    """
    if configured_keys := settings.environment.get(KEY_SETTING, "").strip():
        return Cipher(_parse_keys(configured_keys, KEY_SETTING))
    # Other machines read this store, and could not decrypt with a key that was generated here.
    if settings.on_azure or settings.state == AZURE_STATE:
        raise EncryptionKeyError(f"There is no key to encrypt stored secrets with. {_SETTING_ADVICE}")
    key_path = Path(f"{settings.state}.key")
    try:
        if not key_path.exists():
            _create_key_file(key_path)
        stored_keys = key_path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise EncryptionKeyError(f"The key file {key_path.name} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise EncryptionKeyError(
            f"Cannot use the key file {key_path.name}: {error.strerror}. {_SETTING_ADVICE}"
        ) from None
    keys = _parse_keys(stored_keys, f"the key file {key_path.name}")
    for key in keys:
        from toolcrib.screening.known_secrets import register_secret  # It loads pydantic_core.

        register_secret(key, is_setting=True)
    return Cipher(keys)


def derive_keys(configured_keys: str, context: bytes) -> list[bytes]:
    """Derive a key for `context` from each key in TOOLCRIB_ENCRYPTION_KEY. Raises EncryptionKeyError."""
    return [_derive_key(key, context) for key in _parse_keys(configured_keys, KEY_SETTING)]


def _parse_keys(text: str, source: str) -> list[str]:
    keys = [key.strip() for key in text.strip().strip(",").split(",")]
    for number, key in enumerate(keys, 1):
        # Azure passes a Key Vault reference on as text when it cannot resolve it, and that text is no secret.
        if key.lower().startswith("@microsoft.keyvault("):
            raise EncryptionKeyError(
                f"Key {number} in {source} is an unresolved Key Vault reference. "
                "Check that the app's identity can read the secret."
            )
        if len(key) < MIN_KEY_LENGTH:
            raise EncryptionKeyError(
                f"Key {number} in {source} has {len(key)} characters. Each key needs at least "
                f"{MIN_KEY_LENGTH}, and commas separate keys."
            )
    return keys


def _create_key_file(key_path: Path) -> None:
    """Link a complete file into place, so that racing processes all read the key of the first."""
    key_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=key_path.parent, suffix=".key", delete_on_close=False) as file:
        file.write(f"{secrets.token_hex(32)}\n".encode())
        file.flush()
        os.fsync(file.fileno())
        file.close()
        with suppress(FileExistsError):
            key_path.hardlink_to(file.name)


def _derive_key(key: str, context: bytes) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    derivation = HKDF(SHA256(), length=32, salt=None, info=context)
    return derivation.derive(key.encode(errors="surrogatepass"))
