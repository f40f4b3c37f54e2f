"""Formats evidence as text, JUnit XML and HTML."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from toolcrib.release.checks import CheckResult
from toolcrib.release.diff import join_lines
from toolcrib.release.evidence import Evidence


def format_label(check: CheckResult) -> str:
    """Return the check's status for display, in upper case if it blocks the release."""
    if check.status == "passed":
        return "passed"
    if check.status == "failed":
        return "FAILED" if check.is_blocking else "missed"
    return "REQUIRED" if check.is_blocking else "not checked"


def format_detail(check: CheckResult) -> str:
    """Return the check's detail, preceded by the reason that it blocks."""
    if check.failure:
        return f"{check.failure.capitalize()}. {check.detail}"
    if check.status == "not_checked" and check.is_blocking:
        return f"Required, but not checked. {check.detail}"
    return check.detail


def format_check(check: CheckResult) -> str:
    """Return the terminal output for one check."""
    lines = [join_lines(check.id)]
    if check.status != "passed" or check.id.startswith("measure/"):
        lines += format_detail(check).splitlines()
    return f"{format_label(check):<13}" + f"\n{'':<15}".join(lines)


def format_counts(evidence: Evidence) -> str:
    """Return the number of checks with each status."""
    counts = Counter(check.status for check in evidence.checks)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['not_checked']} not checked"


def format_text(evidence: Evidence) -> str:
    """Return the verdict, the blocking checks and the affected consumers, for a terminal."""
    verdict = "qualifies" if evidence.passed else "is blocked"
    lines = [f"Version {evidence.version} {verdict}: {format_counts(evidence)}."]
    lines += [format_check(check) for check in evidence.checks if check.is_blocking]
    if affected := [join_lines(consumer.name) for consumer in evidence.consumers if consumer.affected]:
        lines.append(f"Consumers affected: {', '.join(affected)}.")
    return "\n".join(lines)


def format_junit(evidence: Evidence) -> bytes:
    """Return JUnit XML. A blocking check is a failure, and any other check that did not pass is skipped."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=f"toolcrib qualify {evidence.version}",
        timestamp=evidence.created_at.strftime("%Y-%m-%dT%H:%M:%S"),
        tests=str(len(evidence.checks)),
        errors="0",
    )
    for check in evidence.checks:
        group, _, name = check.id.partition("/")
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        if check.is_blocking:
            ElementTree.SubElement(case, "failure", message=format_detail(check)).text = format_detail(check)
        elif check.status != "passed":
            ElementTree.SubElement(
                case, "skipped", message=f"{format_label(check).capitalize()}: {check.detail}"
            )
    for attribute, tag in (("failures", "failure"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return xml


def format_html(evidence: Evidence) -> str:
    """Return a self-contained HTML report."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html").render(
        evidence=evidence,
        counts=format_counts(evidence),
        format_label=format_label,
        format_detail=format_detail,
    )
