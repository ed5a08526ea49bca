"""Ends `make test-metal` with a report, in Markdown."""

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
    doctor = None
    terminalreporter.section("Please send us all that follows")
    terminalreporter.line("| check | result | seen |\n|---|---|---|")
    for report in reports:
        name = report.nodeid.partition("::test_")[2].replace("_", " ")
        properties = dict(report.user_properties)
        doctor = properties.pop("doctor", doctor)
        seen = "; ".join(map(str, properties.values())).replace("|", "/")
        terminalreporter.line(f"| {name} | {report.outcome} | {' '.join(seen.split())} |")
    if doctor is not None:
        terminalreporter.line("\n" + doctor_page.check_up(doctor))
