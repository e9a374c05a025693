"""The export targets. They share the graphs' layers and differ in the interface around them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.graphs.layers import Precision
from phoneprune_export.targets import native, optimum, ort_mobile, sherpa, token_density
from phoneprune_export.transforms.padding_compression import PaddingCompression
from phoneprune_runtime.artifact.manifest import Manifest, write_manifest
from phoneprune_runtime.errors import InputError
from phoneprune_runtime.languages import parse_languages


@dataclass(frozen=True)
class Target:
    """An artifact format, and the capabilities of the hosts that load it."""

    name: str
    write_files: Callable[[Checkpoint, Path, PaddingCompression, Precision], Manifest]
    decoder_precision: Precision  # the encoder's is always per-channel
    has_native_interface: bool = False  # `phoneprune_runtime` can run it
    applies_token_merging: bool = False  # not if its hosts assume 20 ms for each encoder frame
    supports_compressed_weights: bool = False  # its hosts decompress sparse and 4-bit matrices
    unsupported_languages: tuple[str, ...] = ()
    unsupported_reason: str = ""
    at_risk_languages: tuple[str, ...] = ()  # supported, with `at_risk_warning`
    at_risk_warning: str = ""

    @property
    def has_group_wise_decoder(self) -> bool:
        """Whether the decoder is quantized group-wise, which 4-bit decoder weights require."""
        return self.decoder_precision == "group_wise"

    @property
    def runtime_equivalent(self) -> "Target":
        """A target with the same arithmetic that `phoneprune_runtime` can run, for validation."""
        if self.has_native_interface:
            return self
        return NATIVE if self.has_group_wise_decoder else WEB

    def validate_languages(self, languages: Sequence[str]) -> None:
        """Raise `InputError` if any of `languages` (codes or names) is unsupported."""
        codes = [code for code in parse_languages(languages) if code in self.unsupported_languages]
        if codes:
            raise InputError(
                f"{self.name} cannot serve {', '.join(codes)}: {self.unsupported_reason}"
            )

    def write_artifact(
        self, checkpoint: Checkpoint, directory: Path, padding_compression: PaddingCompression
    ) -> None:
        """Write the graphs and the manifest. SmoothQuant should be applied to `checkpoint`."""
        manifest = self.write_files(
            checkpoint, directory, padding_compression, self.decoder_precision
        )
        write_manifest(replace(manifest, target=self.name), directory)


NATIVE = Target(
    "native",
    native.write_files,
    "group_wise",
    has_native_interface=True,
    applies_token_merging=True,
    supports_compressed_weights=True,
)
WEB = replace(NATIVE, name="web", decoder_precision="per_channel")
MOBILE = Target(
    "ort-mobile",
    ort_mobile.write_files,
    "group_wise",
    has_native_interface=True,
    applies_token_merging=True,
)
SHERPA = Target(
    "sherpa-onnx",
    sherpa.write_files,
    "group_wise",
    unsupported_languages=token_density.list_unsupported_languages(),
    unsupported_reason=sherpa.UNSUPPORTED_REASON,
    at_risk_languages=token_density.list_near_cap_languages(),
    at_risk_warning=sherpa.AT_RISK_WARNING,
)
OPTIMUM = Target("optimum", optimum.write_files, "per_channel")
TARGETS = {target.name: target for target in (NATIVE, MOBILE, WEB, SHERPA, OPTIMUM)}
