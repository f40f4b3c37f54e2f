from toolcrib.screening import redact_data
from toolcrib.screening.known_secrets import KnownSecrets, register_secret


def test_a_known_secret_is_redacted_although_json_escapes_it():
    register_secret('clé "très" sûre')
    assert redact_data([{"note": 'clé "très" sûre'}]) == [{"note": "(REDACTED:api-key)"}]


def test_the_least_recently_added_secret_is_evicted():
    secrets = KnownSecrets(max_count=2)
    for value in ("value-01", "value-02", "value-01", "value-03"):
        secrets.add_secrets([(value, "token")], is_setting=False)
    assert secrets.kinds_by_form == {"value-01": "token", "value-03": "token"}


def test_secrets_from_calls_do_not_evict_or_relabel_a_setting():
    secrets = KnownSecrets(max_count=1)
    secrets.add_secrets([("setting-1", "password")], is_setting=True)
    for value in ("value-01", "value-02", "setting-1"):
        secrets.add_secrets([(value, "token")], is_setting=False)
        assert secrets.kinds_by_form["setting-1"] == "password"
