"""Runs a peer on the same server as toolcrib: uvicorn with uvloop and httptools, and no logging."""

import logging
from typing import Any

import uvicorn


def run_uvicorn(app: Any, port: int) -> None:
    logging.disable()
    uvicorn.run(
        app,
        port=port,
        loop="uvloop",
        http="httptools",
        ws="none",
        proxy_headers=False,
        server_header=False,
        access_log=False,
        log_config=None,
    )
