"""Reading a report's validity checks."""


def get_failures(report):
    """Return the reason of each failed check, by check id."""
    return {check.id: check.reason for check in report.result.failed_checks}


def get_assumptions(report):
    return " ".join(text for check in report.result.checks for text in check.assumptions)


def assert_undecided(report, check_id, reason):
    failures, exit_code = get_failures(report), report.result.gate.exit_code
    assert (failures.get(check_id), exit_code) == (reason, 3), (failures, exit_code)
