"""Run exported artifacts in their hosts: the runtimes that load them."""

# The targets that each host runs. The first host that lists a target is that target's default.
HOST_TARGETS = {
    "chromium": ("web",),
    "python": ("native", "ort-mobile", "web"),
    "sherpa-onnx": ("sherpa-onnx",),
    "optimum": ("optimum",),
    "transformers.js": ("optimum",),
    "transformers.js-chromium": ("optimum",),
}
