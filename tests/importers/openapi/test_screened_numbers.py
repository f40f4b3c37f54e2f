import pytest

from tests.support.backend import respond


@pytest.mark.parametrize("field", ['"password":"a1"', '"note":"a\U000e0068"', '"_untrusted":1'])
def test_screening_keeps_every_digit(serve, backend, field):
    total = '"total":12345678901234567.89'
    backend.on("*", respond(f"{{{field},{total}}}", headers={"Content-Type": "application/json"}))
    result = serve(method="get", overrides={"op": {"untrusted": True}}).call("s_op")
    assert total in result.text
    assert isinstance(result.data["total"], float)
