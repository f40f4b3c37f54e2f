import pytest

from toolcrib import DefinitionError
from toolcrib.importers.openapi.document import parse_document
from toolcrib.release.plan import PlanError
from toolcrib.release.plan_loader import load_plan


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("```yaml\na: b\n```\n", "Markdown"),
        ("a:\r\n\tb: c\r\n", "not tabs"),
        ("a:\xa0b\nc: d\n", "no-break space"),
        ("a:\xa0b\n\nc: d\n", "no-break space"),
        ("a: b: c\n", "quote text"),
    ],
)
def test_plans_and_openapi_documents_explain_the_error(tmp_path, text, hint):
    path = tmp_path / "file.yaml"
    path.write_bytes(text.encode())
    with pytest.raises(PlanError, match=hint):
        load_plan(path)
    with pytest.raises(DefinitionError, match=hint):
        parse_document(path, path.read_bytes())


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("```json\n{}\n```", "Markdown"),
        ("// Ours\n{}", "no comments"),
        ('{"a": 1,\n}', "comma"),
        ("", "empty"),
    ],
)
def test_a_json_document_explains_the_error(tmp_path, text, hint):
    with pytest.raises(DefinitionError, match=rf"\)\. .*{hint}"):
        parse_document(tmp_path / "api.json", text.encode())
