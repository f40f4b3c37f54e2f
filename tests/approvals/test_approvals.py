from dataclasses import replace

import pytest

from tests.support.payment_app import ADA, BOB, SERVICE_PRINCIPAL, PaymentApp
from tests.support.repositories import list_pending_approvals
from toolcrib import Approval, ReadFirst, ToolError
from toolcrib.approvals.requests import DecisionError

APPROVAL = Approval(role="bank.approve")


@pytest.fixture
def app():
    return PaymentApp(approval=APPROVAL, require_key=True)


def get_approval_id(result):
    return result.error["details"]["approval_id"]


def test_an_approval_is_requested_once_and_permits_one_execution(app):
    approval_result = app.pay()
    assert approval_result.error["details"]["approval_url"].endswith(
        f"/api/approvals/{get_approval_id(approval_result)}"
    )
    assert get_approval_id(app.pay()) == get_approval_id(approval_result)
    assert app.run_count == 0
    app.client.approve(approval_result)
    assert app.pay().error_code is None
    assert app.pay().error_code == "DUPLICATE_CALL"
    assert app.pay(key="new").error_code == "APPROVAL_REQUIRED"
    assert app.run_count == 1
    assert app.client.run(app.client.server.approvals.get(get_approval_id(approval_result))).state == "used"


def test_a_denial_applies_for_five_minutes(app):
    app.client.deny(app.pay(), "Wrong account.")
    assert "Wrong account." in app.pay().error["message"]
    assert app.pay(reason="Please.").error_code == "APPROVAL_DENIED"
    app.client.advance(301)
    assert app.pay().error_code == "APPROVAL_REQUIRED"
    assert app.run_count == 0


def test_requests_and_approvals_expire(app):
    expired_result = app.pay()
    app.client.advance(3601)
    with pytest.raises(DecisionError, match="expired"):
        app.client.approve(expired_result)
    approval_result = app.pay()
    app.client.advance(3000)
    app.client.approve(approval_result)
    app.client.advance(301)
    approval_ids = {get_approval_id(result) for result in (expired_result, approval_result, app.pay())}
    assert len(approval_ids) == 3


def test_an_approval_is_bound_to_its_caller_and_all_its_arguments(app):
    approval_result = app.pay(reason="Late.")
    reworded = app.pay(reason="Very late.")
    assert get_approval_id(reworded) == get_approval_id(approval_result)
    assert reworded.error["details"]["requested_arguments"]["reason"] == "Late."
    app.client.approve(approval_result)
    assert app.pay(BOB, reason="Late.").error_code == "APPROVAL_REQUIRED"
    assert app.pay(amount="6", reason="Late.").error_code == "APPROVAL_REQUIRED"
    approved_arguments = app.pay(reason="Very late.").error["details"]["approved_arguments"]
    assert app.run_count == 0
    assert app.pay(**approved_arguments).error_code is None


def test_an_approval_does_not_survive_a_changed_contract(app):
    approval_result = app.pay()
    app.client.approve(approval_result)
    changed_app = PaymentApp(approval=APPROVAL, require_key=True, description="Pay twice.")
    changed_app.client.server.store = app.client.server.store
    assert get_approval_id(changed_app.pay()) != get_approval_id(approval_result)
    assert changed_app.run_count == 0


def test_an_approval_is_consumed_by_a_rejected_attempt(app):
    app.client.approve(app.pay())
    app.side_effect = ToolError("NOT_FOUND", "No.")
    assert [app.pay().error_code, app.pay().error_code] == ["NOT_FOUND", "APPROVAL_REQUIRED"]


@pytest.mark.parametrize(
    ("approver", "expected_message"),
    [
        (replace(ADA, roles={"bank.approve"}, client_id="browser"), "somebody else"),
        (BOB, "needs the role"),
        (replace(SERVICE_PRINCIPAL, roles={"bank.approve"}), "Only a person"),
        (replace(BOB, kind="agent_for_user", roles={"bank.approve"}), "Only a person"),
    ],
)
def test_an_ineligible_approver_is_rejected(app, approver, expected_message):
    decision = app.client.server.approvals.decide(get_approval_id(app.pay()), approve=True, by=approver)
    with pytest.raises(DecisionError, match=expected_message):
        app.client.run(decision)


def test_a_decision_is_final(app):
    approval_result = app.pay()
    app.client.deny(approval_result)
    with pytest.raises(DecisionError, match="denied"):
        app.client.approve(approval_result)


@pytest.mark.parametrize("effect", ["read", "idempotent"])
def test_read_and_idempotent_tools_also_consume_an_approval(effect):
    app = PaymentApp(effect=effect, approval=APPROVAL)
    app.client.approve(app.pay())
    assert app.pay().error_code is None
    assert app.pay().error_code == "APPROVAL_REQUIRED"
    assert app.run_count == 1


def test_arguments_above_the_size_limit_are_rejected(app):
    assert app.pay(reason="x" * 200_001).error_code == "INVALID_ARGUMENT"


def raise_precondition_failed(amount):
    raise ToolError("PRECONDITION_FAILED", f"{amount} is too much.")


@pytest.mark.parametrize(
    "check", [raise_precondition_failed, lambda amount: amount < 5, lambda: "Closed.", lambda: 0]
)
def test_a_failed_check_rejects_the_call_before_approval_is_requested(check):
    app = PaymentApp(approval=APPROVAL, checks=[lambda: True, lambda: None, check])
    assert app.pay().error_code == "PRECONDITION_FAILED"
    assert list_pending_approvals(app.client) == []


def test_a_replay_does_not_rerun_the_checks():
    app = PaymentApp(checks=[lambda: not app.run_count])
    assert app.pay(key="k").error_code is None
    assert app.pay(key="k").error_code is None
    assert app.pay().error_code == "DUPLICATE_CALL"


def test_read_first_requires_a_recent_read_of_the_same_object_by_the_same_caller():
    app = PaymentApp(read_first=ReadFirst("balance", within=60))
    ada = app.client.acting_as(ADA)
    ada.call("balance", account="other")
    app.client.acting_as(BOB).call("balance", account="a")
    assert "Call balance with the same account" in app.pay().error["hint"]

    assert ada.call("balance", account="").error["error"] == "INTERNAL"
    assert app.pay(account="").error_code == "PRECONDITION_FAILED"

    ada.call("balance", account="a", currency="USD")
    assert app.pay().error_code is None
    app.client.advance(61)
    assert app.pay(amount="6").error_code == "PRECONDITION_FAILED"
    ada.call("balance", account="a")
    assert app.pay(amount="6").error_code is None
