"""The packages to install for each optional feature."""

# A copy of pyproject.toml, which a test compares with it. importlib.metadata cannot supply this: a deployed
# app has toolcrib as a plain directory, with no distribution metadata.
# The hint avoids `toolcrib[extra]`: toolcrib is not on PyPI, so that name could install a third party's code.
PACKAGES = {
    "azure": ("azure-data-tables", "azure-identity", "azure-storage-queue"),
    "foundry": ("azure-ai-projects", "azure-identity"),
    "hybrid": ("huggingface-hub", "numpy", "onnxruntime", "tokenizers"),
    "monitor": ("azure-monitor-opentelemetry",),
    "otlp": ("opentelemetry-exporter-otlp-proto-http", "opentelemetry-sdk"),
}


def format_install_hint(extra: str) -> str:
    """Return the install instruction for `extra`, to follow words such as "Qualifying needs "."""
    return f"the {extra} extra. Run: pip install {' '.join(PACKAGES[extra])}"
