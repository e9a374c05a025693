"""Option values of any reasonable type are normalized, and others are rejected by name."""

import numpy as np
import pytest

from phoneprune_runtime import InputError
from phoneprune_runtime.decoding.options import DecodingOptions


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("prompt", None, ""),
        ("prompt", np.str_("So"), "So"),
        ("hotwords", None, ()),
        ("hotwords", "Xu, Ng", ("Xu, Ng",)),
        ("hotwords", {"Xu", "Ng"}, ("Ng", "Xu")),
        ("hotwords", (word for word in ["Xu", "Ng"]), ("Xu", "Ng")),
        ("hotwords", np.array(["Xu", "Ng"]), ("Xu", "Ng")),
        ("beam_size", np.int64(5), 5),
        ("batch_size", np.array(2), 2),
        ("temperature", None, (0.0, 0.4, 0.8)),
        ("temperature", 0, (0.0,)),
        ("temperature", np.float32(0.5), (0.5,)),
        ("temperature", np.linspace(0, 1, 3), (0.0, 0.5, 1.0)),
        ("vad", np.False_, False),
        ("translate", 1, True),
    ],
)
def test_value_is_normalized_to_builtin_types(name, value, expected):
    assert repr(getattr(DecodingOptions(**{name: value}), name)) == repr(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", ["So"]),
        ("hotwords", 5),
        ("hotwords", b"Xu"),
        ("hotwords", ["Xu", None]),
        ("hotwords", {"Xu": 2}),
        ("beam_size", "5"),
        ("beam_size", 2.5),
        ("beam_size", True),
        ("batch_size", np.int64(17)),
        ("temperature", "0.5"),
        ("temperature", [[0, 1]]),
        ("temperature", 10**30),
        ("vad", "false"),
        ("full_window", np.array([1, 0])),
    ],
)
def test_invalid_value_is_rejected_with_its_name_and_value(name, value):
    with pytest.raises(InputError) as caught:
        DecodingOptions(**{name: value})
    assert str(caught.value).startswith(f"{name} must be ")
    assert str(caught.value).endswith(f", got {value!r}")
