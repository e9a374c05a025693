"""The HTML report."""

import shutil
from dataclasses import replace

from phoneprune_edge.reporting.html import write_html_report
from phoneprune_edge.results.validation import ChangedClip
from phoneprune_runtime.artifact.manifest import read_manifest, write_manifest
from tests.compatibility.outputs import FORMAT_1


def test_the_report_escapes_user_text_marks_differences_and_is_self_contained(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "artifact", tmp_path / "out")
    markup = "<script>x</script>{{ 7 * 7 }}"
    write_manifest(replace(read_manifest(directory), source=markup), directory)
    clip = ChangedClip(
        language="en", name=markup, reference=markup, dense="a b", built=f"a {markup}", edits=1
    )
    assert write_html_report(directory, [clip]) == tmp_path / "out-report.html"
    html = (tmp_path / "out-report.html").read_text("utf-8")
    assert "<script" not in html
    assert html.count("&lt;script&gt;x&lt;/script&gt;{{ 7 * 7 }}") == 5
    assert "<mark>b </mark>" in html
    assert "http" not in html
