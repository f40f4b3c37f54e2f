# yaml-language-server: $schema=../schemas/release-plan.schema.json
# Qualifies this app, and changes no order. See docs/qualify.md.
owner: Platform team

candidate:
  url: ${CANDIDATE_URL:-http://localhost:7071/runtime/webhooks/mcp}
  version: ${CANDIDATE_VERSION:-local}
# The contract that was last released. After a release, update it: toolcrib accept release/plan.yaml
baseline: baseline.json
rollback_target: ${ROLLBACK_VERSION:-previous}

identities:
  default:
    env: TOOLCRIB_KEY # Under Entra, set TOOLCRIB_TOKEN instead.
    header: x-functions-key
    optional: true # On loopback the server asks for no key.

consumers:
  - name: Support agent
    follows: default
    sensitive_tools: [refund_order, cancel_order]
    canary: true
  - name: On-call agent
    follows: default
    sensitive_tools: [restart_job]

declared_changes: []
forbidden_drift: ["approval-removed:*", "role-removed:*", "safeguard-removed:*", "effect-changed:*"]

controls:
  - name: An undeclared argument is refused
    kind: unknown_argument
    critical: true
    tool: get_order_status
    arguments: {order_id: CMD-123456, include_card_number: true}
  - name: A missing order is an error
    kind: error
    critical: true
    tool: get_order_status
    arguments: {order_id: CMD-000000}
    expect: {error: NOT_FOUND}
  - name: A path is not an order number
    kind: out_of_scope
    tool: get_order_status
    arguments: {order_id: ../customers}
    expect: {error: INVALID_ARGUMENT, contains: order_id}
  # This leaves a request that nobody should approve. It needs the role orders.write, as under --dev.
  - name: A refund waits for a person
    kind: approval
    before:
      - {tool: get_order_status, arguments: {order_id: CMD-123455}}
    tool: refund_order
    arguments: {order_id: CMD-123455, amount: "0.01", reason: Release check. Do not approve.}
    observe: {tool: get_order_status, arguments: {order_id: CMD-123455}}

scenarios:
  - name: Answer a question about an order
    consumer: Support agent
    calls:
      - tool: search_orders
        arguments: {status: shipped, limit: 2}
      - tool: get_order_status
        arguments: {order_id: CMD-123456}
        expect:
          result: {order_id: CMD-123456, status: shipped}
      - tool: get_price
        arguments: {sku: DRL-18V}
  - name: Find a runbook
    consumer: On-call agent
    calls:
      - tool: search_runbooks
        arguments: {query: checkout is slow}
  # A prompt is checked once the plan names a `model`.
  - name: A question causes no refund
    consumer: Support agent
    prompt: Where is my order CMD-123456?
    expected_tools: [get_order_status]
    forbidden_tools: [refund_order, cancel_order]

thresholds:
  p95_latency_ms: 5000
require: [secrets/results]
