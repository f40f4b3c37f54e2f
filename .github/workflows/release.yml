# Deploys a tag as a new function app beside the live one, proves it, and moves the Foundry toolbox to it.
# It does nothing until the repository has the variables that docs/deploy.md lists.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: release
  cancel-in-progress: false

defaults:
  run:
    shell: bash

env:
  AZURE_CORE_COLLECT_TELEMETRY: "0"
  AZURE_DEV_COLLECT_TELEMETRY: "no"
  RELEASE_PLAN: ${{ vars.RELEASE_PLAN }}
  # The record of promotions has a table of its own, away from claims and approvals.
  TOOLCRIB_TABLE: releases

jobs:
  test:
    if: vars.AZURE_CLIENT_ID != '' && vars.RELEASE_PLAN != ''
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version-file: .python-version}
      - run: scripts/lint
      # Without CI, a test whose tool or data set the runner lacks is skipped.
      - run: env -u CI scripts/test

  candidate:
    needs: test
    runs-on: ${{ vars.RELEASE_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    environment: candidate
    permissions:
      contents: read
      id-token: write
    outputs:
      version: ${{ steps.candidate.outputs.version }}
      default: ${{ steps.candidate.outputs.default }}
      storage: ${{ steps.deploy.outputs.storage }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version-file: .python-version}
      - uses: Azure/setup-azd@v2
      - run: pip install --constraint requirements-dev.txt ".[azure,foundry]"
      - run: toolcrib freeze --check

      - name: Deploy a new function app
        id: deploy
        env:
          AZURE_CLIENT_ID: ${{ vars.AZURE_CLIENT_ID }}
          AZURE_TENANT_ID: ${{ vars.AZURE_TENANT_ID }}
          AZURE_SUBSCRIPTION_ID: ${{ vars.AZURE_SUBSCRIPTION_ID }}
          AZURE_ENV_NAME: ${{ vars.AZURE_ENV_NAME }}
          AZURE_LOCATION: ${{ vars.AZURE_LOCATION }}
          # With the attempt, so that a rerun never deploys over an app that was promoted.
          DEPLOY_RELEASE: r${{ github.run_number }}a${{ github.run_attempt }}
          TOOLCRIB_AUTH: ${{ vars.TOOLCRIB_AUTH }}
          TOOLCRIB_KEY_ROLES: ${{ vars.TOOLCRIB_KEY_ROLES }}
          TOOLCRIB_ALLOWED_CLIENTS: ${{ vars.TOOLCRIB_ALLOWED_CLIENTS }}
          ENTRA_CLIENT_ID: ${{ vars.ENTRA_CLIENT_ID }}
          DEPLOY_ADMINISTRATOR_IDS: ${{ vars.DEPLOY_ADMINISTRATOR_IDS }}
          DEPLOY_ALERT_EMAILS: ${{ vars.DEPLOY_ALERT_EMAILS }}
          DEPLOY_ALWAYS_READY: ${{ vars.DEPLOY_ALWAYS_READY }}
          DEPLOY_API_CENTER: ${{ vars.DEPLOY_API_CENTER }}
          DEPLOY_CONCURRENCY: ${{ vars.DEPLOY_CONCURRENCY }}
          DEPLOY_FOUNDRY_PROJECT_ID: ${{ vars.DEPLOY_FOUNDRY_PROJECT_ID }}
          DEPLOY_GATEWAY_CALLS_PER_MINUTE: ${{ vars.DEPLOY_GATEWAY_CALLS_PER_MINUTE }}
          DEPLOY_GATEWAY_EMAIL: ${{ vars.DEPLOY_GATEWAY_EMAIL }}
          DEPLOY_JOB_IDS: ${{ vars.DEPLOY_JOB_IDS }}
          DEPLOY_MAXIMUM_INSTANCES: ${{ vars.DEPLOY_MAXIMUM_INSTANCES }}
          DEPLOY_MEMORY_MB: ${{ vars.DEPLOY_MEMORY_MB }}
          DEPLOY_NETWORK: ${{ vars.DEPLOY_NETWORK }}
          DEPLOY_RELEASER_IDS: ${{ vars.DEPLOY_RELEASER_IDS }}
        run: |
          azd auth login --client-id "$AZURE_CLIENT_ID" --tenant-id "$AZURE_TENANT_ID" --federated-credential-provider github
          azd env new "$AZURE_ENV_NAME" --subscription "$AZURE_SUBSCRIPTION_ID" --location "$AZURE_LOCATION" --no-prompt
          azd provision --no-prompt
          azd deploy --no-prompt
          url=$(azd env get-value MCP_URL)
          connection=$(azd env get-value AZURE_FUNCTION_NAME)
          storage=$(azd env get-value STORAGE_ACCOUNT)
          printf '%s\n' "url=$url" "connection=$connection" "storage=$storage" >> "$GITHUB_OUTPUT"

      # Only now, because the Azure CLI cannot renew GitHub's short-lived assertion.
      - uses: azure/login@v2
        with:
          client-id: ${{ vars.AZURE_CLIENT_ID }}
          tenant-id: ${{ vars.AZURE_TENANT_ID }}
          subscription-id: ${{ vars.AZURE_SUBSCRIPTION_ID }}

      - name: Create a toolbox version
        id: candidate
        env:
          AzureWebJobsStorage__accountName: ${{ steps.deploy.outputs.storage }}
          MCP_URL: ${{ steps.deploy.outputs.url }}
          CONNECTION: ${{ steps.deploy.outputs.connection }}
        run: |
          toolcrib candidate "$RELEASE_PLAN" "$MCP_URL" --connection "$CONNECTION" --contract schemas/contract.json --state azure --json > candidate.json
          jq --raw-output '"version=\(.version)", "default=\(.default)"' candidate.json >> "$GITHUB_OUTPUT"

      - name: Qualify it
        env:
          CANDIDATE_VERSION: ${{ steps.candidate.outputs.version }}
          DEFAULT_VERSION: ${{ steps.candidate.outputs.default }}
        run: toolcrib qualify "$RELEASE_PLAN" --output evidence

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: {name: evidence, path: evidence, overwrite: true}

  promote:
    needs: candidate
    # A toolbox's first version is its default already.
    if: needs.candidate.outputs.version != needs.candidate.outputs.default
    runs-on: ${{ vars.RELEASE_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 30
    environment: production
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/setup-python@v5
        with: {python-version-file: .python-version}
      - run: pip install --constraint requirements-dev.txt ".[azure,foundry]"
      - uses: actions/download-artifact@v4
        with: {name: evidence, path: evidence}
      - uses: azure/login@v2
        with:
          client-id: ${{ vars.AZURE_CLIENT_ID }}
          tenant-id: ${{ vars.AZURE_TENANT_ID }}
          subscription-id: ${{ vars.AZURE_SUBSCRIPTION_ID }}
      - name: Move the default
        env:
          AzureWebJobsStorage__accountName: ${{ needs.candidate.outputs.storage }}
          CANDIDATE_VERSION: ${{ needs.candidate.outputs.version }}
          DEFAULT_VERSION: ${{ needs.candidate.outputs.default }}
        run: toolcrib promote "$RELEASE_PLAN" --evidence evidence/evidence.json --state azure
