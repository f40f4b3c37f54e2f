from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcrib.storage.codec import Codec, StoredRecord
from toolcrib.storage.store import Row, StoreError


@dataclass(frozen=True, kw_only=True)
class Payment(StoredRecord):
    amount_cents: int
    tenant: str | None = None


def rename_total(row):
    return replace(row, data={"amount": row.data["total"]})


def convert_to_cents(row):
    return replace(row, data=row.data | {"amount": row.data["amount"] * 100})


NAMES = {"fields": {"amount_cents": "amount"}, "extensions": {"tenant": "tenant_id"}}
CODEC = Codec(Payment, **NAMES)
MIGRATING_CODEC = Codec(Payment, **NAMES, migrations=[rename_total, convert_to_cents])
UNKNOWN_FIELDS = st.dictionaries(
    st.text().filter(lambda name: name not in ("amount", "tenant_id")), st.none() | st.text() | st.integers()
)


def test_attributes_are_stored_under_their_explicit_names():
    put = CODEC.encode(Payment(amount_cents=5, tenant="a"), "key", None)

    assert put.data == {"amount": 5}
    assert put.extensions == {"tenant_id": "a"}


def test_a_row_without_an_extension_gets_its_default():
    assert CODEC.decode(Row("key", {"amount": 5}, "v")) == Payment(amount_cents=5, tenant=None)


@given(UNKNOWN_FIELDS, UNKNOWN_FIELDS)
def test_a_rewrite_preserves_unknown_fields(data, extensions):
    payment = CODEC.decode(Row("key", data | {"amount": 5}, "v", extensions=extensions))

    put = CODEC.encode(replace(payment, amount_cents=6), "key", "v")

    assert put.data == data | {"amount": 6}
    assert put.extensions == extensions


@pytest.mark.parametrize(
    ("format_version", "data"), [(1, {"total": 5}), (2, {"amount": 5}), (3, {"amount": 500})]
)
def test_each_later_migration_runs_once(format_version, data):
    payment = MIGRATING_CODEC.decode(Row("key", data, "v", format_version=format_version))

    assert payment.amount_cents == 500
    assert MIGRATING_CODEC.encode(payment, "key", "v").format_version == 3


def test_a_later_format_is_rejected():
    with pytest.raises(StoreError, match="Row key has format 2"):
        CODEC.decode(Row("key", {"amount": 5}, "v", format_version=2))


def test_a_row_without_a_required_field_is_named():
    with pytest.raises(StoreError, match=r"Row key is corrupt.*amount_cents"):
        CODEC.decode(Row("key", {}, "v"))
