"""The open records of a test client's server, as lists."""


def list_pending_approvals(client):
    """Return the pending approval requests, newest first."""
    requests = client.run(_collect(client.server.approvals.iter_pending()))
    return sorted(requests, key=lambda request: request.id)


def list_unknown_claims(client):
    """Return the claims whose outcome is unknown, oldest first."""
    claims = client.run(_collect(client.server.claims.iter_unknown()))
    return sorted(claims, key=lambda claim: claim.started_at)


async def _collect(records):
    return [record async for record in records]
