import os
import subprocess

from tests.support import build_python_command
from toolcrib.cli.output import print_text


def test_a_closed_pipe_causes_no_traceback():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = build_python_command("-m", "toolcrib", "diff", "--rules")
    process = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE, timeout=60)
    os.close(write_fd)
    assert process.returncode == 141
    assert process.stderr == b""


def test_output_escapes_invisible_characters_and_keeps_layout_and_letters(capsys):
    print_text("\x1b\r\x7f\x85\u2028\u202e\u2066\ud800\u200b\u3164\tp\u0430y\r\nend")
    escapes = r"\u001b\r\u007f\u0085\u2028\u202e\u2066\ud800\u200b\u3164"
    assert capsys.readouterr().out == f"{escapes}\tp\u0430y\nend\n"
