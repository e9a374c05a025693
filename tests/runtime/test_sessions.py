"""Loading ONNX Runtime with telemetry disabled."""

import os
import subprocess
import sys

import pytest

VARIABLE = "ORT_DISABLE_TELEMETRY"
# Prints the variable when the extension module loads, and again after the import.
IMPORT_SCRIPT = f"""
import os, sys

def print_on_extension_load(event, arguments):
    if event == "import" and arguments[0].endswith("onnxruntime_pybind11_state") and arguments[1]:
        print(os.environ.get("{VARIABLE}"))

sys.addaudithook(print_on_extension_load)
import phoneprune_runtime
print(os.environ.get("{VARIABLE}"))
"""


@pytest.mark.parametrize("original", [None, "0"])
def test_import_disables_telemetry_and_restores_the_environment(original):
    # ONNX Runtime also disables telemetry if CI is set, so a failure here sends nothing.
    environment = {**os.environ, "CI": "true"}
    environment.pop(VARIABLE, None)
    if original is not None:
        environment[VARIABLE] = original
    command = [sys.executable, "-c", IMPORT_SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["1", str(original)]
