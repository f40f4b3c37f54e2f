import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolcrib.config.settings import Settings
from toolcrib.storage.encryption import KEY_SETTING, EncryptionKeyError, load_cipher

OLD_KEY = "o" * 32
NEW_KEY = "a passphrase with spaces and a letter such as é"


def build_cipher(keys):
    return load_cipher(Settings(state="azure", environment={KEY_SETTING: keys}))


def test_any_json_data_survives_a_round_trip():
    generator, cipher = random.Random(1), build_cipher(NEW_KEY)
    for _ in range(200):
        text = "".join(chr(generator.randrange(0x11000)) for _ in range(generator.randrange(40)))
        data = {text: [text, generator.random(), generator.getrandbits(80), None, True]}
        assert cipher.decrypt(cipher.encrypt(data)) == data


def test_the_first_key_encrypts_and_every_key_decrypts():
    rotated = build_cipher(f"{NEW_KEY}, {OLD_KEY},")
    assert rotated.decrypt(build_cipher(OLD_KEY).encrypt("old")) == "old"
    assert build_cipher(NEW_KEY).decrypt(rotated.encrypt("new")) == "new"
    with pytest.raises(EncryptionKeyError, match=KEY_SETTING):
        build_cipher(OLD_KEY).decrypt(rotated.encrypt("new"))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", f"{KEY_SETTING}=<"),
        (f"{OLD_KEY},hunter2", "Key 2 .* has 7 characters"),
        ("@Microsoft.KeyVault(VaultName=vault;SecretName=key)", "unresolved"),
    ],
)
def test_an_unusable_setting_is_rejected_without_its_value(keys, expected):
    with pytest.raises(EncryptionKeyError, match=expected) as raised:
        build_cipher(keys)
    assert "hunter2" not in str(raised.value)


def test_racing_callers_share_one_private_key_file(tmp_path):
    settings = Settings(state=str(tmp_path / "state" / "state.db"))
    with ThreadPoolExecutor(16) as pool:
        ciphertexts = list(pool.map(lambda number: load_cipher(settings).encrypt(number), range(16)))
    assert [load_cipher(settings).decrypt(each) for each in ciphertexts] == list(range(16))
    [key_path] = (tmp_path / "state").iterdir()
    assert key_path.name == "state.db.key"
    assert os.name == "nt" or key_path.stat().st_mode & 0o777 == 0o600


def test_a_key_file_that_an_editor_saved_still_decrypts_or_names_its_encoding(tmp_path):
    settings, key_path = Settings(state=str(tmp_path / "state.db")), tmp_path / "state.db.key"
    ciphertext = load_cipher(settings).encrypt("data")
    key = key_path.read_text()
    key_path.write_text(key, encoding="utf-8-sig", newline="\r\n")
    assert load_cipher(settings).decrypt(ciphertext) == "data"
    key_path.write_text(key, encoding="utf-16")
    with pytest.raises(EncryptionKeyError, match="UTF-8"):
        load_cipher(settings)
