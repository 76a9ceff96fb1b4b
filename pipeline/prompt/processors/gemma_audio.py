"""Gemma's sound: a log-mel spectrogram, and a mask of the frames that are not padding."""

from collections.abc import Iterator
from typing import Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, model_validator

from greenroom.kernels.arrays import Array
from greenroom.kernels.rounding import ceil_div, round_up
from greenroom.pipeline.package.spec import Tensors
from greenroom.pipeline.prompt.media.audio.mel import mel_filters
from greenroom.pipeline.prompt.processors.base import (
    AudioProcessor,
    Layout,
    Markup,
    Positive,
    Resolution,
    TokenCount,
)

_FRAMES_PER_TOKEN = 4  # Gemma 4's encoder starts with two convolutions of stride 2
_SAMPLES_MULTIPLE = 128


class _GemmaMel(AudioProcessor):
    """What Gemma 3n and 4 share. The defaults are Gemma 4's."""

    max_seconds = 30

    feature_size: int = Field(default=128, ge=1, le=1024)
    frame_length_ms: float = Field(default=20, ge=1, le=100)
    hop_length_ms: float = Field(default=10, ge=1, le=100)
    min_frequency: float = Field(default=0, ge=0)
    max_frequency: Positive = 8000
    preemphasis: float = Field(default=0, ge=0, le=1)
    preemphasis_htk_flavor: bool = True
    fft_overdrive: bool = False
    input_scale_factor: Positive = 1
    dither: Literal[0] = 0
    padding_value: Literal[0] = 0
    mel_floor: Positive = 1e-3
    per_bin_mean: tuple[float, ...] = (0,)
    per_bin_stddev: tuple[Positive, ...] = (1,)

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        if self.min_frequency >= self.max_frequency:
            raise ValueError("min_frequency must be below max_frequency")
        if {len(self.per_bin_mean), len(self.per_bin_stddev)} - {1, self.feature_size}:
            raise ValueError("per_bin_mean and per_bin_stddev need a value for each bin")
        return self

    @property
    def _frame(self) -> int:
        return round(self.sampling_rate * self.frame_length_ms / 1000)

    @property
    def _hop(self) -> int:
        return round(self.sampling_rate * self.hop_length_ms / 1000)

    def _mel(self, samples: Array) -> Array:
        """[frames, bins] of magnitudes. A frame reads one sample more, for the pre-emphasis."""
        spans = sliding_window_view(samples * self.input_scale_factor, self._frame + 1)
        frames, following = spans[:: self._hop, :-1], spans[:: self._hop, 1:]
        if self.preemphasis and self.preemphasis_htk_flavor:
            frames = frames - self.preemphasis * np.c_[frames[:, 0], frames[:, :-1]]
        elif self.preemphasis:
            frames = following - self.preemphasis * frames
        window = np.hanning(self._frame + 1)[:-1].astype(np.float32)
        fft_size = 1 << ((self._frame - 1).bit_length() + self.fft_overdrive)
        filters = mel_filters(
            self.feature_size,
            fft_size,
            self.sampling_rate,
            scale="htk",
            low_hz=self.min_frequency,
            high_hz=self.max_frequency,
        )
        mel: Array = np.abs(np.fft.rfft(frames * window, fft_size)) @ filters
        return mel

    def _features(self, mel: Array) -> Array:
        normal: Array = (np.log(mel) - self.per_bin_mean) / self.per_bin_stddev
        return normal.astype(np.float32)[np.newaxis]


class Gemma4Mel(_GemmaMel):
    """The first frame is centred on the first sample, and a sound takes tokens by its length."""

    markup = Markup("<|audio|>", "<|audio|>", "<|audio>", "<audio|>")

    def layout(self, samples: int, _: Resolution) -> Layout:
        return Layout(self.markup.spell(ceil_div(self._whole_frames(samples), _FRAMES_PER_TOKEN)))

    def feeds(self, samples: Array) -> Iterator[Tensors]:
        padded = np.pad(samples, (self._frame // 2, -len(samples) % _SAMPLES_MULTIPLE))
        features = self._features(self._mel(padded) + self.mel_floor)
        is_real = np.arange(features.shape[1]) < self._whole_frames(len(samples))
        features[:, ~is_real] = 0
        yield {"input_features": features, "input_features_mask": is_real[np.newaxis]}

    def _whole_frames(self, samples: int) -> int:
        return max(0, (samples + self._frame // 2 - self._frame - 1) // self._hop + 1)


class Gemma3nMel(_GemmaMel):
    """Every sound takes the same number of tokens, which its encoder fills up."""

    markup = Markup(
        "<audio_soft_token>", "<audio_soft_token>", "\n\n<start_of_audio>", "<end_of_audio>\n\n"
    )

    audio_seq_length: TokenCount = 188
    frame_length_ms: float = Field(default=32, ge=1, le=100)
    min_frequency: float = Field(default=125, ge=0)
    max_frequency: Positive = 7600
    preemphasis: float = Field(default=0.97, ge=0, le=1)
    fft_overdrive: bool = True
    mel_floor: Positive = 1e-5

    def layout(self, samples: int, _: Resolution) -> Layout:
        has_frame = round_up(samples, _SAMPLES_MULTIPLE) > self._frame
        return Layout(self.markup.spell(self.audio_seq_length * has_frame))

    def feeds(self, samples: Array) -> Iterator[Tensors]:
        padded = np.pad(samples, (0, -len(samples) % _SAMPLES_MULTIPLE))
        features = self._features(np.maximum(self._mel(padded), self.mel_floor))
        is_real = np.arange(features.shape[1]) * self._hop < len(samples)
        yield {"input_features": features, "input_features_mask": is_real[np.newaxis]}
