PYTHON ?= python3
BIN := .venv/bin
CLIP := phoneprune_edge/speech/data/samples/letter.opus
# NumPy starts its BLAS threads before a worker is pinned, and they would spin on the other's core.
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo lint pytest test test-fast benchmark study

demo: .venv/installed
	@echo "Lighter than the defaults: English alone, on built-in speech, with 64 triplets."
	$(BIN)/phoneprune-edge build openai/whisper-base --language en --triplets 64 -o out/whisper-base-en
	$(BIN)/phoneprune-edge transcribe out/whisper-base-en $(CLIP)
	$(BIN)/phoneprune-edge profile out/whisper-base-en $(CLIP)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint pytest

pytest: .venv/installed
	$(PYTEST)

test-fast: .venv/installed
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not network"

# make benchmark SPEECH=directory/with/manifest [ARGS="--model openai/whisper-small"]
benchmark: .venv/installed
	$(BIN)/python -m benchmarks.compare $(SPEECH) $(ARGS)

# make study DATA=directory/with/calibration/and/test; it resumes where it stopped.
study: .venv/installed
	$(BIN)/python -m benchmarks.study $(DATA) $(ARGS)

# torch goes first and pinned: an open range can pull gigabytes of CUDA.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[build,serve,microphone,dev]'
	touch $@
