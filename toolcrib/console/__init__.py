"""The web pages on which operators decide approvals and settle unknown outcomes."""
