"""The geometry of Whisper's audio input."""

import numpy as np
from numpy.typing import NDArray

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 30 * SAMPLE_RATE  # the longest input of the encoder
SAMPLES_PER_ENCODER_FRAME = SAMPLE_RATE // 50  # 20 ms
