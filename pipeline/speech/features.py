"""The log-mel spectrogram that a speech encoder takes."""

from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import AliasChoices, Field

from greenroom.kernels.arrays import Array
from greenroom.pipeline.package.settings import Section, read_as
from greenroom.pipeline.prompt.media.audio.mel import mel_filters

_HIGHEST_HZ = 8000  # at any sample rate
_LEAST_POWER = 1e-10
_RANGE = 8  # in powers of ten below the loudest bin


class LogMel(Section):
    """The keys are those of transformers' feature extractor."""

    feature_size: int = Field(default=80, ge=1, le=1024)
    sampling_rate: int = Field(default=16000, ge=1000, le=192_000)
    n_fft: int = Field(default=400, ge=2, le=8192)
    hop_length: int = Field(default=160, ge=32, le=8192)
    chunk_length: int = Field(default=30, ge=2, le=120)  # a window's seconds
    padding_side: Literal["right"] = "right"
    padding_value: Literal[0] = 0
    dither: Literal[0] = 0

    @staticmethod
    def read(folder: Path) -> "LogMel":
        """As in transformers, a section of the whole processor's config comes first."""
        nested = read_as(_Processor, folder, "processor_config.json").features
        return nested or read_as(LogMel, folder, "preprocessor_config.json")

    @property
    def frame_seconds(self) -> float:
        return self.hop_length / self.sampling_rate

    @property
    def window_samples(self) -> int:
        return self.chunk_length * self.sampling_rate

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1, self.feature_size, self.window_samples // self.hop_length)

    def of(self, samples: Array) -> Array:
        """Of one window, which silence fills up. Frames attend to that too, so it must stay."""
        window = np.pad(samples.astype(np.float32), (0, self.window_samples - len(samples)))
        centred = np.pad(window, self.n_fft // 2, mode="reflect")
        frames = sliding_window_view(centred, self.n_fft)[:: self.hop_length][: self.shape[-1]]
        periodic_hann = np.hanning(self.n_fft + 1)[:-1].astype(np.float32)
        power = np.ascontiguousarray(np.abs(np.fft.rfft(frames * periodic_hann)).T) ** 2
        # Not a product of matrices, whose threads would go on spinning beside the encoder's.
        mels = np.array([(weights * power[bins]).sum(axis=0) for bins, weights in self._bands])
        levels = np.log10(mels.clip(min=_LEAST_POWER))
        features: Array = (levels.clip(min=levels.max() - _RANGE)[np.newaxis] + 4) / 4
        return features

    @cached_property
    def _bands(self) -> list[tuple[Array, Array]]:
        """For each mel, the few bins that it takes, and a column of their weights."""
        sizes = (self.feature_size, self.n_fft, self.sampling_rate)
        filters = mel_filters(*sizes, scale="slaney", high_hz=_HIGHEST_HZ, equal_area=True)
        return [(np.flatnonzero(f), f[f != 0, np.newaxis].astype(np.float32)) for f in filters.T]


class _Processor(Section):
    features: LogMel | None = Field(
        default=None, validation_alias=AliasChoices("feature_extractor", "audio_processor")
    )
