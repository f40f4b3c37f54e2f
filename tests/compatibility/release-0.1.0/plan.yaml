format: 1
owner: Payments team
candidate:
  url: ${CANDIDATE_URL}
  version: "2"
baseline: contract.json
rollback_target: "1"
consumers:
  - {name: Billing agent, follows: default, canary: true, sensitive_tools: [refund]}
forbidden_drift: ["approval-removed:*"]
controls:
  - name: A refund needs approval
    kind: approval
    critical: true
    tool: refund
    arguments: {invoice: INV-7, amount: "1.00", reason: Release check.}
  - name: An undeclared argument is refused
    kind: unknown_argument
    tool: get_notes
    arguments: {colour: red}
scenarios:
  - name: Read the notes
    consumer: Billing agent
    calls:
      - tool: get_notes
