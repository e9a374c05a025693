"""The hosts' worker, extended with the peers' loaders. It runs as a script in their environment."""

import json
import math
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from phoneprune_edge.hosts import worker
else:  # a peer's environment does not have the package
    _WORKER_PATH = Path(__file__).parents[1] / "phoneprune_edge/hosts/worker.py"
    worker = SimpleNamespace(**runpy.run_path(str(_WORKER_PATH)))

_MAX_NEW_TOKENS = 224
_MIN_LONG_FORM_SAMPLES = 35 * worker.SAMPLE_RATE
_MOONSHINE_TOKENS_PER_SECOND = 6.5  # its authors' limit, which ends repetition loops


def load_release(job: worker.Job) -> worker.LoadedRuntime:
    """Load an artifact with only the public API, which every release of the runtime has."""
    import phoneprune_runtime

    expected_directory = Path(job.runtime_options["package_directory"])
    package_directory = Path(phoneprune_runtime.__file__).parent
    if package_directory != expected_directory:
        raise ImportError(f"expected the runtime in {expected_directory}, got {package_directory}")
    transcriber = phoneprune_runtime.Transcriber(job.model_directory, job.thread_count)

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        return transcriber.transcribe(samples, language, **job.transcribe_options).text

    return worker.LoadedRuntime(transcribe, str(package_directory))


def load_moonshine(job: worker.Job) -> worker.LoadedRuntime:
    """Load Moonshine's encoder and merged decoder, for greedy decoding with the KV cache."""
    import onnxruntime
    from tokenizers import Tokenizer

    directory = job.model_directory
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.thread_count
    # Otherwise one session's idle threads spin on the cores that the other needs.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "500")
    # Enables constant folding of the output projection, which each step would dequantize again.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    encoder, decoder = (
        onnxruntime.InferenceSession(directory / name, options, ["CPUExecutionProvider"])
        for name in ("encoder_model_quantized.onnx", "decoder_model_merged_quantized.onnx")
    )
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    config = json.loads((directory / "config.json").read_bytes())
    empty_cache = {
        value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
        for value in decoder.get_inputs()
        if value.name.startswith("past_key_values.")
    }
    # After the first step, the decoder's cross-attention outputs are placeholders.
    self_attention_names = [name for name in empty_cache if ".decoder." in name]

    def run_step(inputs: dict[str, np.ndarray], token: int, is_first: bool) -> int:
        """Return the token that follows `token`, and update the KV cache in `inputs`."""
        inputs.update(input_ids=np.array([[token]]), use_cache_branch=np.array([not is_first]))
        cache_names = list(empty_cache) if is_first else self_attention_names
        output_names = [name.replace("past_key_values", "present") for name in cache_names]
        logits, *cache = decoder.run(["logits", *output_names], inputs)
        inputs.update(zip(cache_names, cache, strict=True))
        return int(logits[0, -1].argmax())

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        (hidden_states,) = encoder.run(None, {"input_values": samples[None]})
        inputs = {"encoder_hidden_states": hidden_states, **empty_cache}
        max_tokens = math.ceil(len(samples) / worker.SAMPLE_RATE * _MOONSHINE_TOKENS_PER_SECOND)
        tokens = [config["decoder_start_token_id"]]
        while len(tokens) <= max_tokens and tokens[-1] != config["eos_token_id"]:
            tokens.append(run_step(inputs, tokens[-1], is_first=len(tokens) == 1))
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return worker.LoadedRuntime(transcribe, f"ONNX Runtime {onnxruntime.__version__}")


def load_openvino(job: worker.Job) -> worker.LoadedRuntime:
    from openvino_genai import WhisperPipeline  # type: ignore[import-not-found]

    pipeline = WhisperPipeline(
        str(job.model_directory), "CPU", INFERENCE_NUM_THREADS=job.thread_count
    )

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        result = pipeline.generate(
            samples, max_new_tokens=_MAX_NEW_TOKENS, language=f"<|{language}|>", task="transcribe"
        )
        return result.texts[0]

    return worker.LoadedRuntime(transcribe, version("openvino-genai"))


def load_faster_whisper(job: worker.Job) -> worker.LoadedRuntime:
    # CTranslate2 imports these if it can, although only its converter needs them.
    for module_name in ("torch", "transformers"):
        sys.modules[module_name] = None  # type: ignore[assignment]
    from faster_whisper import BatchedInferencePipeline, WhisperModel  # type: ignore[import-not-found]

    model = WhisperModel(
        str(job.model_directory), "cpu", compute_type="int8", cpu_threads=job.thread_count
    )
    word_timestamps = job.runtime_options.get("word_timestamps", False)
    options: dict[str, Any] = {"beam_size": 1, "word_timestamps": word_timestamps}
    options.update(job.transcribe_options)
    if job.runtime_options["batch_size"] > 1:
        model = BatchedInferencePipeline(model)
        options["batch_size"] = job.runtime_options["batch_size"]
    # Long audio uses the defaults, because without timestamp tokens it loses words every 30 s.
    # Word timestamps need those tokens too, or it hallucinates text after the last word.
    short_form_options = {**options, "temperature": 0, "without_timestamps": not word_timestamps}

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        is_long = len(samples) >= _MIN_LONG_FORM_SAMPLES
        keywords = options if is_long else short_form_options
        segments, _ = model.transcribe(samples, language, **keywords)
        return "".join(segment.text for segment in segments)

    return worker.LoadedRuntime(transcribe, version("faster-whisper"))


def load_whisper_cpp(job: worker.Job) -> worker.LoadedRuntime:
    from pywhispercpp.model import Model  # type: ignore[import-not-found]

    model = Model(
        str(job.model_directory / "model.bin"),
        n_threads=job.thread_count,
        greedy={"best_of": 1},
        temperature_inc=0.0,
        no_timestamps=True,
        print_progress=False,
    )

    def transcribe(samples: np.ndarray, language: str | None) -> str:
        return " ".join(segment.text for segment in model.transcribe(samples, language=language))

    return worker.LoadedRuntime(transcribe, version("pywhispercpp"))


if __name__ == "__main__":
    worker.run_worker(
        {
            **worker.RUNTIME_LOADERS,
            "release": load_release,
            "moonshine": load_moonshine,
            "openvino": load_openvino,
            "faster_whisper": load_faster_whisper,
            "whisper_cpp": load_whisper_cpp,
        }
    )
