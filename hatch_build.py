"""Puts the files of a new app into the wheel. An editable install reads them from the checkout."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TemplateHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        root = Path(self.root)
        template = runpy.run_path(str(root / "toolcrib/cli/scaffold/template.py"))
        for name, path in template["find_files"](root, template["FULL_PATTERNS"]).items():
            build_data["force_include"][str(path)] = f"{template['WHEEL_DIRECTORY']}/{name}"
