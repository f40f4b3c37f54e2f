"""The Node programs that package.json pins."""

import shutil

from tests.support import ROOT, skip_unless


def build_node_command(script, *arguments):
    """Return the command line for a script under node_modules. Skips the test where that is not installed."""
    node = shutil.which("node")
    path = ROOT / "node_modules" / script
    skip_unless(node and path.exists(), f"{script} needs Node 26 and `npm ci`")
    return [node, str(path), *map(str, arguments)]
