"""Azure Monitor's exporter must not export the lines that it logs about each export."""

import logging

import azure.functions as func
import pytest

from toolcrib import Suite, register

HTTP_LOGGER = "azure.core.pipeline.policies.http_logging_policy"
EXPORTER_LOGGER = "azure.monitor.opentelemetry.exporter"


@pytest.fixture(autouse=True)
def configure_logging_as_the_worker_does(caplog):
    for name in (HTTP_LOGGER, EXPORTER_LOGGER):
        caplog.set_level(logging.NOTSET, name)
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize("name", [HTTP_LOGGER, f"{EXPORTER_LOGGER}.export._base"])
def test_only_warnings_of_the_exporter_reach_the_root_logger(caplog, name):
    register(func.FunctionApp(), Suite("empty"))
    logging.getLogger(name).info("export succeeded")
    logging.getLogger(name).warning("export failed")

    assert caplog.messages == ["export failed"]


def test_a_level_that_the_app_set_is_kept(caplog):
    logging.getLogger(HTTP_LOGGER).setLevel(logging.INFO)
    register(func.FunctionApp(), Suite("empty"))
    logging.getLogger(HTTP_LOGGER).info("request sent")

    assert caplog.messages == ["request sent"]
