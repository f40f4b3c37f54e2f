from io import BytesIO

import pytest
from werkzeug.formparser import MultiPartParser

from toolcrib import DefinitionError

TEXT = {"type": "string"}


def build_form(**fields):
    return {"content": {"multipart/form-data": {"schema": {"type": "object", "properties": fields}}}}


def test_text_fields_arrive_as_they_were_given(serve, backend):
    client = serve(
        body=build_form(note=TEXT, tags={"type": "array", "items": TEXT}, urgent={"type": "boolean"})
    )
    note = 'Café\r\n--\r\nContent-Disposition: form-data; name="urgent"\r\n'
    assert client.call("s_op", note=note, tags=["a", "b"], urgent=False).error is None
    (sent,) = backend.requests
    media_type, _, boundary = sent.headers["content-type"].partition("; boundary=")
    fields, _ = MultiPartParser().parse(BytesIO(sent.body), boundary.encode(), len(sent.body))
    assert media_type == "multipart/form-data"
    assert fields.to_dict(flat=False) == {"note": [note], "tags": ["a", "b"], "urgent": ["false"]}


@pytest.mark.parametrize(
    "field",
    [
        {},
        {"type": "object"},
        TEXT | {"contentMediaType": "image/png"},
        {"type": "array", "items": TEXT | {"format": "binary"}},
        {"anyOf": [TEXT, TEXT | {"format": "binary"}]},
    ],
)
def test_a_form_with_any_other_field_is_skipped(serve, field):
    with pytest.raises(DefinitionError, match="a form of text fields"):
        serve(body=build_form(note=TEXT, other=field))
