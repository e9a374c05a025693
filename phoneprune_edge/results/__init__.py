"""The frozen records that the public functions return, and that manifests store.

Each field's name is its key in `--json` output and in stored headers, so renaming one changes a
format. This package needs only the runtime's dependencies.
"""
