# `azd up` creates what infra/ describes and deploys this folder, less what .funcignore names.
name: toolcrib

requiredVersions:
  azd: ">= 1.24.0" # The first that reads a hook's `config`.

services:
  mcp:
    project: .
    language: python
    host: function
    # By name rather than by tag, because a resource group holds one function app for each release.
    resourceName: ${AZURE_FUNCTION_NAME}

hooks:
  preprovision:
    run: ./infra/hooks/preprovision.py
    config: {virtualEnvName: .venv}
  postprovision:
    run: ./infra/hooks/postprovision.py
    config: {virtualEnvName: .venv}
  postdeploy:
    run: ./infra/hooks/postdeploy.py
    config: {virtualEnvName: .venv}
