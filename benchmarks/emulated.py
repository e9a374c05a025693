"""Compare artifacts on emulated CPUs with the host CPU (x86-64 Debian or Ubuntu, with qemu-user).

Emulated latency does not predict a real device's, but it does reveal a slow fallback kernel.
"""

import os
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from benchmarks.cache import get_benchmark_cache
from benchmarks.command import run_benchmark
from benchmarks.harness import Candidate, format_measurements, measure_candidates, sample_clips
from phoneprune_edge.hosts.environments import ensure_directory
from phoneprune_edge.hosts.runner import HOST_RUNNERS, PYTHON_WORKER, run_python_worker
from phoneprune_edge.hosts.subprocesses import run_command
from phoneprune_edge.hosts.worker import Job

_REPOSITORY_ROOT = Path(__file__).parents[1]
_ARM_PART_NUMBERS = {"cortex-a72": "0xd08", "cortex-a76": "0xd0b"}  # Raspberry Pi 4 and 5
_CPUS = ("Haswell", *_ARM_PART_NUMBERS)
_MANYLINUX_TAGS = ("manylinux2014", "manylinux_2_26", "manylinux_2_27", "manylinux_2_28")


@click.command(help=__doc__)
@click.argument("speech", type=Path)
@click.argument("artifacts", type=Path, nargs=-1, required=True)
@click.option("--cpu", "cpus", type=click.Choice(_CPUS), multiple=True, default=_CPUS)
@click.option("--clips", "clip_count", type=click.IntRange(1), default=3, show_default=True)
def main(speech: Path, artifacts: tuple[Path, ...], cpus: tuple[str, ...], clip_count: int) -> None:
    clips = sample_clips(speech, clip_count)
    for artifact in artifacts:
        candidates = [Candidate(f"{artifact.name}, host CPU", artifact, HOST_RUNNERS["python"])]
        candidates += [Candidate(cpu, artifact, partial(run_emulated, cpu)) for cpu in cpus]
        measurements = measure_candidates(
            candidates, clips, round_count=1, thread_count=1, warm_up_load=False
        )
        click.echo(format_measurements(measurements, clips))


def run_emulated(cpu: str, job: Job) -> None:
    """Run `job` in the Python runtime under qemu, without a warm-up."""
    command: list[str | Path]
    python_paths = [_REPOSITORY_ROOT / "runtime"]
    if cpu in _ARM_PART_NUMBERS:
        sysroot = ensure_directory(
            get_benchmark_cache() / "arm64", "Downloading Python for arm64", _create_arm_sysroot
        )
        _write_cpuinfo(sysroot, _ARM_PART_NUMBERS[cpu])
        command = ["qemu-aarch64", "-cpu", cpu, "-L", sysroot, sysroot / "usr/bin/python3"]
        python_paths.append(sysroot / "packages")
    else:
        command = ["qemu-x86_64", "-cpu", cpu, sys.executable]
    extra_env = {"PYTHONPATH": os.pathsep.join(map(str, python_paths))}
    run_python_worker(command, PYTHON_WORKER, "phoneprune", replace(job, warm_up=False), extra_env)


def _write_cpuinfo(sysroot: Path, part_number: str) -> None:
    """Write an ARM /proc/cpuinfo. ONNX Runtime crashes on the x86 file that qemu would expose."""
    fields = f"CPU implementer : 0x41\nCPU architecture: 8\nCPU part : {part_number}\n\n"
    entries = [f"processor : {index}\n{fields}" for index in range(os.cpu_count() or 1)]
    (sysroot / "proc").mkdir(exist_ok=True)
    (sysroot / "proc/cpuinfo").write_text("".join(entries))


def _create_arm_sysroot(sysroot: Path) -> None:
    """Unpack Python and the runtime's dependencies, without changing the system's packages."""
    (sysroot / "apt/lists/partial").mkdir(parents=True)
    apt_options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::status": "/dev/null",
        "Dir::State::Lists": sysroot / "apt/lists",
        "Dir::Cache": sysroot / "apt",
    }
    apt_get = ["apt-get", *(f"-o{name}={value}" for name, value in apt_options.items())]
    run_command(*apt_get, "update")
    run_command(*apt_get, "install", "-dy", "--no-install-recommends", "python3", "libstdc++6")
    for package in sysroot.glob("apt/archives/*.deb"):
        run_command("dpkg", "-x", package, sysroot)

    project = tomllib.loads((_REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    python_version = (sysroot / "usr/bin/python3").resolve().name.removeprefix("python")
    pip_flags = [
        *(f"--platform={tag}_aarch64" for tag in _MANYLINUX_TAGS),
        "--only-binary=:all:",
        f"--python-version={python_version}",
        f"--target={sysroot}/packages",
    ]
    run_command(sys.executable, "-m", "pip", "install", *pip_flags, *project["dependencies"])


if __name__ == "__main__":
    run_benchmark(main)
