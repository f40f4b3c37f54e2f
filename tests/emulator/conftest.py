import os
import sys
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _restore_process_state():
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        yield
    sys.modules.pop("function_app", None)
