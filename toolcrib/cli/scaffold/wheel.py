"""Builds a wheel of the installed toolcrib.

A new app needs one because toolcrib is on no package index, and installers do not keep the original wheel.
"""

import csv
import io
from base64 import urlsafe_b64encode
from hashlib import sha256
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from toolcrib.cli.scaffold import template

_WHEEL_METADATA = "Wheel-Version: 1.0\nGenerator: toolcrib\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel() -> tuple[str, bytes]:
    """Build a reproducible wheel from the installed package and the app template.

    Returns:
        The wheel's file name and content.

    Raises:
        PackageNotFoundError: toolcrib is not installed.
    """
    installed = distribution("toolcrib")
    stem = f"toolcrib-{installed.version}"

    paths = template.find_files(Path(__file__).parents[3], ["toolcrib/**/*"])
    for name, path in template.find_files(template.get_root(), template.FULL_PATTERNS).items():
        paths[f"{template.WHEEL_DIRECTORY}/{name}"] = path
    entries = {name: path.read_bytes() for name, path in sorted(paths.items())}
    # The other metadata files describe this installation, and direct_url.json may contain a password.
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            entries[f"{stem}.dist-info/{name}"] = text.encode()
    entries[f"{stem}.dist-info/WHEEL"] = _WHEEL_METADATA.encode()
    record_path = f"{stem}.dist-info/RECORD"
    entries[record_path] = _build_record(entries, record_path)

    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        for name, data in entries.items():
            entry = ZipInfo(name)  # Its default timestamp is constant, which keeps the wheel reproducible.
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", content.getvalue()


def _build_record(entries: dict[str, bytes], record_path: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for name, data in entries.items():
        digest = urlsafe_b64encode(sha256(data).digest()).rstrip(b"=").decode()
        writer.writerow([name, f"sha256={digest}", len(data)])
    writer.writerow([record_path, "", ""])
    return text.getvalue().encode()
