"""Transcription, short of running the model: features, windows, segments and subtitles."""
