"""Ends `make test-metal` with a report, in Markdown."""

import json
import subprocess

from harness import command
from macml.runner.tracking.terminal import doctor_page


def pytest_terminal_summary(terminalreporter):
    reports = [
        report
        for outcome in ("passed", "failed", "error", "skipped")
        for report in terminalreporter.getreports(outcome)
        if "metal/checks.py" in report.nodeid and (report.when == "call" or not report.passed)
    ]
    if not reports:
        return
    doctor = subprocess.run([command("macml-doctor"), "--json"], capture_output=True, text=True)
    terminalreporter.section("Please send us all that follows")
    terminalreporter.line("| check | result | seen |\n|---|---|---|")
    for report in reports:
        name = report.nodeid.partition("::test_")[2].replace("_", " ")
        seen = "; ".join(str(value) for _, value in report.user_properties).replace("|", "/")
        terminalreporter.line(f"| {name} | {report.outcome} | {' '.join(seen.split())} |")
    terminalreporter.line(
        "\n" + (doctor_page.check_up(json.loads(doctor.stdout)) if doctor.stdout else doctor.stderr)
    )
